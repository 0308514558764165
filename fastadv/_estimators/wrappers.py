"""Inspect, clone and fit the steps nested in scikit-learn's pipelines and other meta-estimators."""

from collections.abc import Iterator
from typing import Any

from sklearn import config_context
from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import MetadataRequest, get_routing_for_object
from sklearn.utils.validation import has_fit_parameter

# The transformers in these modules ignore y, unless their tags require it. Elsewhere the tags are unreliable:
# SelectFromModel and PLSRegression read y without declaring it.
_UNSUPERVISED_MODULES = (
    "sklearn.cluster.",
    "sklearn.decomposition.",
    "sklearn.feature_extraction.",
    "sklearn.feature_selection._variance_threshold",
    "sklearn.impute.",
    "sklearn.kernel_approximation",
    "sklearn.manifold.",
    "sklearn.preprocessing.",
    "sklearn.random_projection",
)


def _is_placeholder(step: Any) -> bool:
    """Return whether ``step`` is None, "passthrough" or "drop"."""
    return step is None or isinstance(step, str)


def iter_inner_estimators(model: Any, *, keep_frozen_steps: bool = False) -> Iterator[Any]:
    """Yield the estimators in ``model`` that an input passes through, in order.

    With ``keep_frozen_steps``, a frozen transformer in a pipeline stays in its wrapper.
    """
    if isinstance(model, Pipeline):
        for _, step in model.steps:
            if keep_frozen_steps and isinstance(step, FrozenEstimator) and hasattr(step, "transform"):
                yield step
            else:
                yield from iter_inner_estimators(step, keep_frozen_steps=keep_frozen_steps)
    elif isinstance(model, FrozenEstimator):
        yield from iter_inner_estimators(model.estimator, keep_frozen_steps=keep_frozen_steps)
    elif hasattr(model, "best_estimator_"):
        yield from iter_inner_estimators(model.best_estimator_, keep_frozen_steps=keep_frozen_steps)
    elif not _is_placeholder(model):
        yield model


def _get_children(step: Any) -> dict[str, Any] | None:
    """Return the children of a composite ``step`` by name (fitted if it is), or None for any other step."""
    if type(step) is Pipeline:
        return dict(step.steps)
    if type(step) is FeatureUnion:
        return dict(step.transformer_list)
    if type(step) is ColumnTransformer and hasattr(step, "transformers_"):
        return dict(step.named_transformers_)
    if type(step) is ColumnTransformer:
        return {name: child for name, child, _ in step.transformers} | {"remainder": step.remainder}
    return None


def may_read_y(step: Any) -> bool:
    """Return whether fitting ``step`` may use y. It is true unless the transformer is known to ignore y."""
    if _is_placeholder(step) or isinstance(step, FrozenEstimator):
        return False
    children = _get_children(step)
    if children is not None:
        return any(map(may_read_y, children.values()))
    if not type(step).__module__.startswith(_UNSUPERVISED_MODULES):
        return True
    return bool(get_tags(step).target_tags.required)


def clone_supervised_steps(step: Any) -> Any:
    """Clone ``step`` for a refit, with the children that cannot depend on y frozen.

    A one-hot encoder beside a target encoder then still knows a level that only held-out rows have.
    """
    cloned = clone(step, safe=False)
    for name, child in (_get_children(step) or {}).items():
        if _is_placeholder(cloned.get_params()[name]):
            continue
        if not may_read_y(child):
            cloned.set_params(**{name: FrozenEstimator(child)})
            continue
        cloned.set_params(**{name: clone_supervised_steps(child)})
        if isinstance(step, Pipeline):  # the later steps take this one's output
            break
    return cloned


def fit_transform_weighted(transformer: Any, X: Any, y: Any, sample_weight: Any) -> Any:
    """Fit ``transformer`` in place, and pass ``sample_weight`` to every nested step whose ``fit`` takes it.

    A nested step can decline the weights with ``set_fit_request(sample_weight=False)``.
    """
    if has_fit_parameter(transformer, "sample_weight"):
        return transformer.fit_transform(X, y, sample_weight=sample_weight)
    # ColumnTransformer and FeatureUnion forward fit parameters only through metadata routing.
    with config_context(enable_metadata_routing=True, enable_metadata_auto_requests=True):
        _request_weights(transformer)
        if get_routing_for_object(transformer).consumes("fit_transform", ["sample_weight"]):
            return transformer.fit_transform(X, y, sample_weight=sample_weight)
    return transformer.fit_transform(X, y)


def _request_weights(step: Any) -> None:
    """Request ``sample_weight`` for nested third-party steps, which have no automatic request."""
    for child in (_get_children(step) or {}).values():
        if _is_placeholder(child) or isinstance(child, FrozenEstimator):
            continue
        _request_weights(child)
        if not (has_fit_parameter(child, "sample_weight") and hasattr(child, "set_fit_request")):
            continue
        routing = get_routing_for_object(child)
        if isinstance(routing, MetadataRequest) and routing.fit.requests.get("sample_weight") is None:
            child.set_fit_request(sample_weight=True)


def transform_steps(steps: list[Any], X: Any) -> Any:
    for step in steps:
        X = step.transform(X)
    return X
