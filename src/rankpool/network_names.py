"""What a network's name says about where it comes from. Nothing here imports torch."""

LIBRARIES = ("timm/", "torchvision/")


def is_external(name: str) -> bool:
    return name.startswith(LIBRARIES) or "." in name


def own_module(name: str) -> str | None:
    """The module to import for `my_module.MyNet`; None for a name of any other kind."""
    return None if name.startswith(LIBRARIES) else name.rpartition(".")[0] or None
