"""The ai.onnx.ml operators."""

from functools import partial

import numpy as np

from tests.special import IS_OLD_RUNTIME

from ..harness import F, P, S

ML = partial(S, domain="ai.onnx.ml")
SIX = [0.5, -1.0, 0.25, 0.75, 1.5, -0.5]
TRANSFORMS = ["NONE", "LOGISTIC", "SOFTMAX", "SOFTMAX_ZERO"]
Classifier = partial(ML, "LinearClassifier", outputs=2)
Svm = partial(ML, "SVMRegressor", F(2, 3), rho=[0.5], kernel_params=[0.3, 0.5, 3.0])

SAMPLES = [
    *(
        sample
        for name in TRANSFORMS
        for sample in (
            ML("LinearRegressor", F(2, 3), coefficients=SIX, intercepts=[1.0, 2.0], targets=2, post_transform=name),
            ML("LinearRegressor", F(2, 6), coefficients=SIX, post_transform=name),
            Classifier(F(3, 2), coefficients=SIX, intercepts=SIX[:3], classlabels_ints=[4, 2, 9], post_transform=name),
        )
    ),
    *(
        Classifier(F(2, 6), coefficients=SIX, intercepts=[0.1], classlabels_strings=["no", "sí"], post_transform=name)
        for name in TRANSFORMS
        if not (IS_OLD_RUNTIME and name == "LOGISTIC")
    ),
    ML("LinearRegressor", F(3), coefficients=SIX, intercepts=[1.0], targets=2),
    ML("LinearRegressor", np.float32([[1], [4]]), coefficients=[0.2], post_transform="PROBIT", step=0.05),
    Classifier(F(3), coefficients=SIX, intercepts=[0.0, 1.0], classlabels_strings=["a", "b"]),
    ML("Scaler", F(2, 3), offset=SIX[:3], scale=SIX[3:]),
    ML("Scaler", F(3), offset=[1.0], scale=[2.0]),
    ML("Scaler", F(2, 3, 2), offset=SIX[:3], scale=SIX[3:]),
    *(ML("Normalizer", x, norm=norm) for norm in ("MAX", "L1", "L2") for x in (F(2, 4), -P(3))),
    ML(
        "Imputer",
        np.float32([[1, np.nan], [np.nan, 2]]),
        imputed_value_floats=[5.0, 6.0],
        replaced_value_float=np.nan,
        torch=lambda x: x.nan_to_num(5.0),
    ),
    ML(
        "Imputer",
        np.float32([[1, 0], [0, 2]]),
        imputed_value_floats=SIX,
        replaced_value_float=0.0,
        torch=lambda x: x * (x != 0),
    ),
    ML("ArrayFeatureExtractor", F(2, 4), [3, 0, 3]),
    ML("ArrayFeatureExtractor", F(4), np.array([[1], [2]])),
    ML("FeatureVectorizer", F(2, 3), F(2, 1), F(2, 2, 2), inputdimensions=[3, 2, 3]),
    ML("FeatureVectorizer", F(3), inputdimensions=[3]),
    ML("Binarizer", F(2, 3), threshold=0.1),
    Svm(coefficients=SIX[:3]),
    Svm(coefficients=SIX[:3], one_class=1),
    *(
        Svm(coefficients=[1.0, -2.0], support_vectors=SIX, n_supports=2, kernel_type=kind)
        for kind in ("LINEAR", "POLY", "RBF", "SIGMOID")
    ),
]
