"""Text from a guest, made safe for terminals and logs."""

import re

_COLOUR = r"\x1b\[[0-9;]*m"
_CONTROL = r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]"
_COLOURS = re.compile(_COLOUR)
_CONTROLS_AND_RETURNS = re.compile(rf"{_CONTROL}|\r")
_CONTROLS_BUT_COLOURS = re.compile(rf"(?!{_COLOUR}){_CONTROL}")


def _spelled(match: re.Match[str]) -> str:
    return f"\\x{ord(match[0]):02x}"


def without_colour(text: str) -> str:
    return _COLOURS.sub("", text)


def escaped(text: str) -> str:
    """Spell out every control character but newline and tab."""
    return _CONTROLS_AND_RETURNS.sub(_spelled, text)


def one_line(text: str, limit: int = 500) -> str:
    """For a log line or an error message."""
    return escaped(text[:limit]).replace("\n", "\\n")


def for_terminal(text: str) -> str:
    """Keep colours and progress bars; spell out what could move the cursor or reach the clipboard."""
    return _CONTROLS_BUT_COLOURS.sub(_spelled, text)


def flag_for(setting: str) -> str:
    """A setting's name on a command line."""
    return "--" + setting.replace("_", "-")
