"""Speech recognition with discrete tokens and an LLM, on ESPnet."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from espnet_ext.inference.speech2text import Speech2Text
    from espnet_ext.inference.speech2units import Speech2Units

__all__ = ["Speech2Text", "Speech2Units"]
__version__ = "0.3.0"


def __getattr__(name: str) -> Any:
    # Both classes need torch, which scoring and planning must not wait for.
    if name in __all__:
        from importlib import import_module

        return getattr(import_module(f"espnet_ext.inference.{name.lower()}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
