"""Whether two contenders computed the same thing."""

import hashlib

import numpy as np

# Some gradients are zero but for rounding (an attention key's bias), so they are judged beside the others.
_SMALLEST_SCALE = 1e-4


def keyed_by_weight(pairs):
    """Name each gradient after its weight's value, as exporters rename and transpose weights."""
    keyed = {}
    for weight, gradient in pairs:
        layouts = [(weight, gradient), (weight.T, gradient.T)] if weight.ndim == 2 else [(weight, gradient)]
        candidates = {hashlib.sha256(w.tobytes()).hexdigest()[:12]: g for w, g in layouts}
        digest = min(candidates)
        keyed[f"{sorted(weight.shape)} {digest}"] = candidates[digest]
    return keyed


def difference(ours, theirs):
    """The largest relative distance between two results, each {group: {name: array}}, and where it is."""
    distances = []
    for group, expected in theirs.items():
        if unmatched := ours[group].keys() ^ expected.keys():
            return np.inf, f"{group}: only one side has {sorted(unmatched)}"
        floor = _SMALLEST_SCALE * max(map(np.linalg.norm, expected.values()))
        for name, value in expected.items():
            distance = np.linalg.norm(np.ravel(ours[group][name]) - np.ravel(value)) / max(np.linalg.norm(value), floor)
            distances.append((float(distance) if np.isfinite(distance) else np.inf, f"{group}: {name}"))
    return max(distances)


def fit_result(losses, weights):
    """The weights count as one vector: a bias that stays near zero has no meaningful relative error."""
    return {
        "losses": {"curve": np.asarray(losses, np.float64)},
        "weights": {"all": np.concatenate([np.ravel(weight) for weight in weights])},
    }


def pass_result(output, tensors_and_gradients):
    return {"output": {"first": output}, "gradients": keyed_by_weight(tensors_and_gradients)}
