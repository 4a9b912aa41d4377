"""Files to encoded rows, on pyarrow and NumPy. Nothing here imports torch.

`files` opens a `Source` of batches, `cells` says what their cells mean, and an `Encoding` turns them into a model's
inputs. `training` works an encoding out, and streams shuffled rows.
"""
