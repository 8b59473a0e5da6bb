"""JSON Schema's formats of strings, as patterns."""

_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d\d\d|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_IN_ANY_YEAR = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = rf"({_YEAR}-{_IN_ANY_YEAR}|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d+)?([Zz]|[+-]{_MINUTE})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_DAYS = r"(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)"
_HEX = "[0-9A-Fa-f]"
_BYTE = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]*[A-Za-z0-9])?"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_IN_URI = rf"([\w.~!$&'()*+,;=:@/?-]|%{_HEX}{_HEX})"
_HOST = rf"//([\w.~-]+(:\d+)?)?([/?]{_IN_URI}*)?"

# llguidance's own allow the year 0, 29 February in any year and a 61st second.
CALENDAR = {"date": f"^{_DATE}$", "time": f"^{_TIME}$", "date-time": f"^{_DATE}[Tt]{_TIME}$"}

# llguidance knows its formats only between a JSON string's quotes. These also serve a bare string,
# and leave out rare forms, such as a URI with a password.
PATTERNS = CALENDAR | {
    "duration": rf"^P({_DAYS}({_HOURS})?|{_HOURS}|\d+W)$",
    "uuid": f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$",
    "ipv4": rf"^{_BYTE}(\.{_BYTE}){{3}}$",
    "email": rf"^{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})+$",
    "uri": rf"^[A-Za-z][A-Za-z0-9+.-]*:({_HOST}|\w{_IN_URI}*)(#{_IN_URI}*)?$",
}
