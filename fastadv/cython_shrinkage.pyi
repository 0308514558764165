from fastadv._types import Matrix, Vector

def _solve_shrinkage_batch(
    coefs: Matrix, eigenvalues: Matrix | None, epsilons: Vector, noise_vars: Vector, out: Vector
) -> None: ...
