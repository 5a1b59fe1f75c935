"""Fast CP (CANDECOMP/PARAFAC) tensor decomposition, in batch and on streams.

``__init__.pyi`` lists the public names. Each is imported on first use, so ``import polyadic``
costs almost nothing.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)
# `help` and `import *` fetch every listed name, and CPTransformer needs an extra.
__all__ = [name for name in _names if name != "CPTransformer"]


def __dir__() -> list[str]:
    return __all__
