import torch


def plain(result):
    """With jagged and keyed tensors spelt out, so that `assert_close` can compare them."""
    if hasattr(result, "key_dim"):
        return result.to_dict()
    if hasattr(result, "offsets_or_none"):
        return [result.values(), result.lengths().long(), result.weights_or_none()]
    if isinstance(result, dict):
        return {key: plain(item) for key, item in result.items()}
    return [plain(item) for item in result] if isinstance(result, tuple | list) else result


def assert_matches(compiled, model, *args, **kwargs):
    with torch.no_grad():
        expected = model(*args, **kwargs)
    torch.testing.assert_close(plain(compiled(*args, **kwargs)), plain(expected), rtol=1e-4, atol=1e-4, equal_nan=True)
