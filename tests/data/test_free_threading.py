"""Free-threaded Python: the import keeps the GIL disabled, and threaded results match serial ones."""

import subprocess
import sys
import sysconfig

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import make_data

from fastadv import AdversarialClassifierCV, AdversarialRegressorCV, cv_path
from fastadv._two_stage.cross_validation import downdate as updates

RADII = np.linspace(0, 1, 12)


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="needs free-threaded Python")
def test_importing_leaves_the_gil_off(each_instruction_set):
    program = (
        "import sys, fastadv; fastadv._backend.numpy_backend.get_kernels(); print(sys._is_gil_enabled())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "False"


@pytest.mark.parametrize(
    "threat",
    [{}, {"threat": RADII}, {"threat": [RADII, RADII**2]}, {"threat": RADII, "norm": np.inf}],
    ids=["ball", "radii", "directions", "box"],
)
@pytest.mark.parametrize(
    "folds", [{}, {"groups": np.arange(5000) // 3}, {"cv": 8}], ids=["rows", "groups", "cv"]
)
def test_threaded_cv_path_matches_serial(threat, folds, each_blocking, monkeypatch):
    monkeypatch.setattr(updates, "_WORK_PER_TASK", 0)  # many small tasks, for the worker threads
    X, y = make_data(4500, 12, unlabeled=500)
    threaded, serial = (
        cv_path(X, y, [1, 100], [0, 0.1, 0.5], per_sample=True, n_threads=n, **threat, **folds)
        for n in (8, 1)
    )
    assert_allclose(threaded.predictions, serial.predictions, rtol=1e-12, atol=1e-13)
    assert_allclose(threaded.loss, serial.loss, rtol=1e-12)


@pytest.mark.parametrize("estimator", [AdversarialRegressorCV, AdversarialClassifierCV])
@pytest.mark.parametrize("norm", [2, np.inf])
def test_threaded_adversarial_training_matches_serial(estimator, norm):
    X, y = make_data(3000, 12)
    y = y > np.median(y) if estimator is AdversarialClassifierCV else y
    threaded, serial = (
        estimator(0.1, [1, 100], threat=RADII, norm=norm, n_threads=n).fit(X, y).cv_loss_ for n in (8, 1)
    )
    assert_allclose(threaded, serial, rtol=1e-9)
