"""Files to encoded examples, on pyarrow and NumPy. Nothing here imports torch.

`open_source` reads a file as Arrow batches. `prepare` works out an `Encoding` from a training file, and that
encoding turns the batches of any later file into `Examples`.
"""

from holdall.data.encoding import Encoding
from holdall.data.examples import Examples
from holdall.data.formats import open_source
from holdall.data.labels import LabelReader, require_both_classes
from holdall.data.source import Batch, Source
from holdall.data.training import Decision, Progress, TrainingData, prepare

__all__ = [
    "Batch",
    "Decision",
    "Encoding",
    "Examples",
    "LabelReader",
    "Progress",
    "Source",
    "TrainingData",
    "open_source",
    "prepare",
    "require_both_classes",
]
