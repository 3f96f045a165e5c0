"""Drafters that other packages register."""

from importlib.metadata import entry_points

GROUP = "outrider.drafters"


def installed_plugins() -> dict[str, str]:
    """By method name, as module:class. Nothing is imported."""
    return {point.name: f"{point.module}:{point.attr}" for point in entry_points(group=GROUP)}
