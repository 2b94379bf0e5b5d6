"""Bad arguments to the norms, softmaxes and losses are refused while tracing."""

import jax
import numpy as np
import pytest

import jaxkern as jk

pytestmark = pytest.mark.host


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


X, LABELS = ones(2, 3, 4), ones(2, 3, dtype=int)
VALID = {
    jk.layer_norm: {"x": X},
    jk.rms_norm: {"x": X},
    jk.add_layer_norm: {"x": X, "residual": X},
    jk.add_rms_norm: {"x": X, "residual": X},
    jk.softmax: {"x": X},
    jk.log_softmax: {"x": X},
    jk.attention_softmax: {"scores": X},
    jk.cross_entropy: {"logits": X, "labels": LABELS},
    jk.linear_cross_entropy: {"x": X, "weight": ones(5, 4), "labels": LABELS},
}

BAD = [
    (jk.layer_norm, {"x": ones(4, dtype=int)}, TypeError, "x must be bfloat16.*got int64"),
    (jk.layer_norm, {"x": 1.0}, ValueError, r"axes \[..., W\], but got the shape \(\)"),
    (jk.layer_norm, {"scale": ones(3)}, ValueError, r"scale must have the shape \(4,\).*\(3,\)"),
    (jk.layer_norm, {"bias": ones(1)}, ValueError, r"bias must have the shape \(4,\).*\(1,\)"),
    (jk.layer_norm, {"bias": ones(4, 3), "begin_axis": 1}, ValueError, r"\(3, 4\).*flat, \(12,\)"),
    (jk.rms_norm, {"scale": ones(3)}, ValueError, "Pass one number for each element"),
    (jk.rms_norm, {"scale": ones(1, 4)}, ValueError, r"Pass scale.reshape\(\(4,\)\)"),
    (jk.layer_norm, {"scale": ones(2, 4)}, ValueError, r"rank of x.*\(2, 4\).*add axes of size 1"),
    (jk.layer_norm, {"bias": ones(3, 1, 4)}, ValueError, r"bias must broadcast.*\(3, 1, 4\)"),
    (jk.rms_norm, {"x": X[:1], "scale": X}, ValueError, r"scale must broadcast.*\(1, 3, 4\)"),
    (jk.rms_norm, {"scale_offset": 1}, ValueError, "scale_offset=1.0 and no scale. Pass a scale"),
    (jk.rms_norm, {"scale_offset": ones()}, TypeError, "scale_offset must be a Python number"),
    (jk.add_rms_norm, {"scale_offset": np.inf}, ValueError, "scale_offset must be finite"),
    (jk.layer_norm, {"begin_axis": 3}, ValueError, r"begin_axis must lie in \[-3, 3\).*got 3"),
    (jk.layer_norm, {"return_stats": 1}, TypeError, "return_stats must be a Python bool"),
    (jk.rms_norm, {"begin_axis": -4}, ValueError, "begin_axis must lie in.*got -4"),
    (jk.rms_norm, {"begin_axis": 1.0}, TypeError, "begin_axis must be a Python int"),
    (jk.rms_norm, {"epsilon": -1e-6}, ValueError, "epsilon must not be negative.*-1e-06"),
    (jk.rms_norm, {"epsilon": float("nan")}, ValueError, "epsilon must be finite"),
    (jk.rms_norm, {"epsilon": ones()}, TypeError, "epsilon must be a Python number"),
    (jk.add_rms_norm, {"residual": ones(4)}, ValueError, r"residual.*\(2, 3, 4\).*got \(4,\)"),
    (jk.add_rms_norm, {"residual": None}, TypeError, "residual must be an array"),
    (jk.add_layer_norm, {"input_bias": X}, ValueError, r"input_bias must have the shape \(4,\)"),
    (jk.softmax, {"axis": 3}, ValueError, r"axis must lie in \[-3, 3\).*got 3"),
    (jk.softmax, {"x": 1.0, "axis": 1}, ValueError, r"axis must lie in \[-1, 1\)"),
    (jk.softmax, {"axis": (2, -1)}, ValueError, r"not repeat an axis, but got \(2, -1\)"),
    (jk.softmax, {"where": ones(4)}, TypeError, "where must be boolean, but got float32"),
    (jk.log_softmax, {"where": ones(3, dtype=bool)}, ValueError, r"where must broadcast.*\(3,\)"),
    (jk.log_softmax, {"dtype": np.int32}, TypeError, "dtype must be bfloat16.*got int32"),
    (jk.log_softmax, {"dtype": "wide"}, TypeError, "dtype must be bfloat16.*got wide"),
    (jk.attention_softmax, {"scores": ones(3, 4)}, ValueError, r"\[..., H, T, S\].*\(3, 4\)"),
    (jk.attention_softmax, {"bias": ones(4, 3)}, ValueError, r"bias must broadcast.*\(4, 3\)"),
    (jk.attention_softmax, {"mask": X}, TypeError, "mask must be boolean"),
    (jk.attention_softmax, {"scale": ones(2)}, ValueError, r"scale must have the shape \(\)"),
    (jk.attention_softmax, {"scale": None}, TypeError, "scale must be an array"),
    (jk.attention_softmax, {"alibi_slopes": ones(3)}, ValueError, r"alibi_slopes.*\(2,\)"),
    (jk.attention_softmax, {"local_window_size": -1}, ValueError, "none negative, but got -1"),
    (jk.attention_softmax, {"query_offset": 0.5}, TypeError, "query_offset must hold integers"),
    (jk.cross_entropy, {"labels": ones(2, 3)}, TypeError, "labels must hold integers.*float32"),
    (jk.cross_entropy, {"labels": LABELS[..., None]}, ValueError, r"\(2, 3\).*got \(2, 3, 1\)"),
    (jk.cross_entropy, {"labels": ones(2, 3, 4, dtype=int)}, ValueError, "argmax for one-hot"),
    (jk.softmax, {"x": ones(4, dtype=complex)}, TypeError, "x must be bfloat16.*got complex"),
    (jk.cross_entropy, {"logits": 1.0}, ValueError, r"logits must have the axes \[..., V\]"),
    (jk.cross_entropy, {"ignore_index": 0.0}, TypeError, "ignore_index must be a Python int"),
    (jk.cross_entropy, {"label_smoothing": 1.5}, ValueError, r"in \[0, 1\], but got 1.5"),
    (jk.cross_entropy, {"z_loss": -1}, ValueError, "z_loss must not be negative, but got -1"),
    (jk.cross_entropy, {"softcap": 0}, ValueError, "softcap must be positive, but got 0"),
    (jk.linear_cross_entropy, {"weight": ones(4, 5)}, ValueError, r"\(4, 5\).*Transpose"),
    (jk.linear_cross_entropy, {"bias": ones(4)}, ValueError, r"bias must have the shape \(5,\)"),
    (jk.linear_cross_entropy, {"labels": LABELS[0]}, ValueError, r"labels.*\(2, 3\).*got \(3,\)"),
    (jk.linear_cross_entropy, {"token_weights": ones(3)}, ValueError, r"token_weights.*\(2, 3\)"),
    (jk.linear_cross_entropy, {"reduction": "max"}, ValueError, "\"mean\", but got 'max'"),
    (jk.linear_cross_entropy, {"chunk_size": 0}, ValueError, "chunk_size must be positive"),
    (jk.linear_cross_entropy, {"precision": "best"}, ValueError, "precision must be.*'best'"),
]


@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    [pytest.param(*x, id=f"{x[0].__name__}-{'-'.join(x[1])}") for x in BAD],
)
def test_bad_argument(function, changes, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: function(**VALID[function] | changes))
