"""Saved models with one thing changed, and with a manifest that vouches for the change."""

import copy
import json
from hashlib import sha256

import numpy as np

ODD = [None, True, 0, 1, -1, 2, 1.5, 2**31, 2**62, 2**63, -(2**63), 10**30, "", "x", "x*x + -1", [], {}, [[]], {"": 0}]


def mutated(document, random):
    """One value is dropped, repeated, nudged, or replaced by an odd one or by another from a like place."""
    root = [copy.deepcopy(document)]
    places = [*_places(root)]

    def pick(items):
        return items[random.integers(len(items))]

    holder, key = pick(places)
    value = holder[key]
    match random.integers(6):
        case 0 if holder is not root:
            del holder[key]
        case 1 if isinstance(holder, list):
            holder.insert(key, value)
        case 1:
            holder[pick([k for _, k in places if isinstance(k, str)])] = holder.pop(key)
        case 2 | 3 if isinstance(value, int):
            holder[key] = not value if isinstance(value, bool) else value + pick([-1, 1, -2, 64])
        case 2 | 3 | 4:
            alike = [h[k] for h, k in places if type(h[k]) is type(value) and h[k] != value]
            named = [h[k] for h, k in places if k == key and h[k] != value]
            holder[key] = copy.deepcopy(pick(named or alike or ODD))
        case _:
            holder[key] = pick(ODD)
    return root[0]


def _places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from _places(value)


class Files:
    """The graph part of a saved model, in memory."""

    def __init__(self, folder):
        self.manifest = json.loads((folder / "manifest.json").read_bytes())
        text, content = ((folder / entry["file"]).read_bytes() for entry in self.manifest["parts"]["graph"].values())
        start = 8 + int.from_bytes(content[:8], "little")
        self.document, self.header, self.data = json.loads(text), json.loads(content[8:start]), content[start:]

    def arrays(self):
        header = json.dumps(self.header).encode()
        header += b" " * (-(8 + len(header)) % 64)
        return len(header).to_bytes(8, "little") + header + self.data

    def write(self, folder, document=None, arrays=None, manifest=lambda manifest: manifest):
        contents = {
            "document": json.dumps(self.document).encode() if document is None else document,
            "arrays": self.arrays() if arrays is None else arrays,
        }
        listed = {}
        for role, content in contents.items():
            (folder / role).unlink(missing_ok=True)  # an earlier model may have it mapped
            (folder / role).write_bytes(content)
            listed[role] = {"file": role, "size": len(content), "sha256": sha256(content).hexdigest()}
        (folder / "manifest.json").write_text(json.dumps(manifest(self.manifest | {"parts": {"graph": listed}})))
        return folder

    def write_mutant(self, folder, seed):
        random, mutant = np.random.default_rng(seed), copy.copy(self)
        match random.integers(8):
            case 0:
                return self.write(folder, manifest=lambda manifest: mutated(manifest, random))
            case 1:
                content, at = self.arrays(), random.integers(len(self.arrays()) - len(self.data))
                return self.write(folder, arrays=content[:at] + (random.bytes(1) + content[at + 1 :]) * (seed % 4 > 0))
            case 2 | 3:
                mutant.header = mutated(self.header, random)
            case _:
                mutant.document = mutated(self.document, random)
        return mutant.write(folder)
