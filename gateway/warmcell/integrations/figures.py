"""A plotly figure from a guest, made safe to show on the host, which would fetch any address in it."""

import re
from typing import Any

import plotly.graph_objects as go

from warmcell.protocol.message import decode

_INLINE_IMAGE = re.compile(r"data:image/(png|jpeg|gif|webp);base64,[A-Za-z0-9+/=\s]*")
_SETS_AN_ADDRESS = re.compile("source|geojson|style|symbol|icon|images|map", re.IGNORECASE)
_STYLE_NAME = re.compile(r"[\w-]*")
_TAG = re.compile(r"<[^<>]*>")


def from_json(data: bytes) -> Any:
    # Built first, so each key has its one name: plotly also takes "map_style" and "images[0].source".
    figure = go.Figure(decode(data, dict[str, Any], "the figure"))
    return go.Figure(_stripped(figure.to_plotly_json()))


def _stripped(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _stripped(item) for key, item in value.items() if not _is_address(key, item)}
    if isinstance(value, list | tuple):
        return [_stripped(item) for item in value]
    return _TAG.sub(_harmless, value) if isinstance(value, str) else value


def _harmless(tag: re.Match[str]) -> str:
    """In a label, a style can load a cursor or a fill. Without a bracket or an escape, none can."""
    return "<span>" if "style" in tag[0].lower() and any(mark in tag[0] for mark in "(\\&") else tag[0]


def _is_address(key: str, value: object) -> bool:
    match key, value:
        case "source" | "geojson", str(address):
            return not _INLINE_IMAGE.fullmatch(address)
        case "source", [*items]:  # a map's tiles; but a Sankey diagram's are numbers
            return any(isinstance(item, str) for item in items)
        case "style", str(name):
            return not _STYLE_NAME.fullmatch(name)
        case "style", dict():  # a map's own, which names its tiles, fonts and sprites
            return True
        case "args" | "args2", _:  # a button's or a slider's, which can set any of the above
            return bool(_SETS_AN_ADDRESS.search(repr(value)))
    return key in ("icon", "symbol") and "/" in repr(value)
