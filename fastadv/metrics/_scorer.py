"""The metrics as a ``scoring`` argument for scikit-learn's searches."""

import copy
from collections.abc import Hashable
from typing import Any, Self

from sklearn.metrics import get_scorer
from sklearn.utils.metadata_routing import MetadataRequest

from fastadv._backend.parallel import ParallelExecutor
from fastadv._threat import check_epsilon, check_norm
from fastadv._types import ColumnLike, ScoringLike, TableLike, ThreatLike
from fastadv._validation.arrays import name_nonfinite_column
from fastadv._validation.devices import dispatch_arrays
from fastadv.metrics._models import UnwrappedModel, resolve_attack
from fastadv.metrics._scores import compute_score_curve


class _AdversarialScorer:
    """The result of ``adversarial_scorer``. ``make_scorer`` does not pass the model or X to a metric."""

    # Older pickles lack these attributes.
    threat: ThreatLike | None = None
    target_class: Hashable | None = None
    scoring: ScoringLike | None = None

    def __init__(
        self,
        epsilon: float | None,
        norm: float | None,
        threat: ThreatLike | None,
        target_class: Hashable | None,
        scoring: ScoringLike | None,
    ) -> None:
        self.epsilon = epsilon
        self.norm = norm
        self.threat = threat
        self.target_class = target_class
        self.scoring = scoring
        self.weight_request: bool | str | None = None

    @dispatch_arrays
    def __call__(
        self, estimator: Any, X: TableLike, y: ColumnLike, sample_weight: ColumnLike | None = None
    ) -> float:
        if type(estimator).__name__ in ("_IdentityRegressor", "_IdentityClassifier"):
            raise ValueError(
                "Without cv, RidgeCV and RidgeClassifierCV pass a scorer only their leave-one-out "
                "predictions, and adversarial_scorer needs the model and X. Pass cv, such as cv=5, or use "
                "fastadv.TwoStageRegressorCV, whose leave-one-out error is the adversarial one."
            )
        return _score_model(estimator, X, y, self, sample_weight)

    def __repr__(self) -> str:
        arguments = []
        if self.epsilon is not None:
            arguments.append(repr(self.epsilon))
        if self.norm is not None:
            arguments.append(f"norm={self.norm:g}")
        for name in ("threat", "target_class", "scoring"):
            if getattr(self, name) is not None:
                arguments.append(f"{name}={getattr(self, name)!r}")
        return f"adversarial_scorer({', '.join(arguments)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return adversarial_scorer, (self.epsilon, self.norm), vars(self)

    def _accept_sample_weight(self) -> bool:
        """Return True. A weighted search with several scorers requires this method of each of them."""
        return True

    def set_score_request(self, *, sample_weight: bool | str | None) -> Self:
        """Set whether metadata routing passes ``sample_weight``, as for scikit-learn's scorers."""
        self.weight_request = sample_weight
        return self

    def get_metadata_routing(self) -> Any:
        request = MetadataRequest(owner="adversarial_scorer")
        if self.weight_request is None:
            # add_request would record None as the user's choice, which disables the automatic request.
            request.score.requests["sample_weight"] = None
            request.score.add_auto_request("sample_weight")
        else:
            request.score.add_request(param="sample_weight", alias=self.weight_request)
        return request


@name_nonfinite_column
def _score_model(estimator: Any, X: Any, y: Any, scorer: _AdversarialScorer, sample_weight: Any) -> float:
    model = UnwrappedModel.from_model(estimator)
    config = resolve_attack(model, scorer.epsilon, scorer.norm, scorer.threat)
    executor = ParallelExecutor.create(None)
    (score,) = compute_score_curve(
        model, X, y, config, [config.epsilon], sample_weight, executor, scorer.target_class, scorer.scoring
    )
    return score if model.is_classifier or scorer.scoring is not None else -score


def adversarial_scorer(
    epsilon: float | None = None,
    norm: float | None = None,
    *,
    threat: ThreatLike | None = None,
    target_class: Hashable | None = None,
    scoring: ScoringLike | None = None,
) -> _AdversarialScorer:
    """Make a scorer for ``GridSearchCV`` or ``cross_validate`` that evaluates a model under attack.

    The default score is minus :func:`adversarial_mse`, or a classifier's :func:`robust_accuracy`.
    The threat applies to the X that is passed to the search, so candidates that scale it differently face
    the same attack. Omitted parameters are taken from each candidate, so pass those that the search varies:
    otherwise the candidate with the weakest threat scores best. Rows without a label are skipped.

    Parameters
    ----------
    epsilon : float, optional
        The size of the attack, as a multiple of ``threat``. It is 1 if only ``threat`` is given. If
        neither is given, both are those that the model was fitted against.
    norm : {2, np.inf}, optional
        With 2, the changes to all features share one Euclidean budget. With ``np.inf``, every feature can
        change by its full radius at once. The default is the norm that the model was fitted against,
        or else 2.
    threat : array, dict, Series, data frame or Move, optional
        What the attacker can change: a radius, :class:`~fastadv.Move` or :class:`~fastadv.Swap` for each
        feature, by position or by name, or a 2-D array whose rows are directions. By default every
        feature has a radius of 1.
    target_class : label, optional
        A class that every row moves toward, whatever its true class, as loan applicants move toward
        approval. By default each row moves away from its true class.
    scoring : str or callable, optional
        A scikit-learn scorer, such as ``"roc_auc"``, to apply to the labeled rows that
        :func:`~fastadv.metrics.attack` returns. X must then be in memory.

    Returns
    -------
    callable
        A function of ``(estimator, X, y, sample_weight=None)``. A higher score is better.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from sklearn.linear_model import Ridge
    >>> from sklearn.model_selection import GridSearchCV
    >>> from fastadv.metrics import adversarial_scorer
    >>> search = GridSearchCV(Ridge(), {"alpha": [0.01, 1, 100]}, scoring=adversarial_scorer(0.02))
    >>> search.fit(*load_diabetes(return_X_y=True)).best_params_
    {'alpha': 1}
    """
    if epsilon is not None or threat is not None:
        epsilon = check_epsilon(epsilon, threat)
    if norm is not None:
        norm = check_norm(norm)
    get_scorer(scoring)  # raises an error for an unknown name
    return _AdversarialScorer(epsilon, norm, copy.deepcopy(threat), target_class, scoring)
