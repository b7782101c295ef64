"""What a channel's name says about its quantity, for the cases that its values leave open.

A temperature that rises without noise has the values of a counter, and a setpoint has those of a
dead sensor. Each pattern matches whole words of a name, and ISA 5.1 tags such as `TI-101`.
"""

import re
from enum import Enum

from pipelines.data.name_matching import split_words


class NameHint(Enum):
    TEMPERATURE = r"temp|temperat\w+|t[iet]c?(?= ?\d)|deg ?[cf]|celsius"
    RESTS_AT_ZERO = (
        r"flow\w*|speed|rpm|rotation|current|amps?|power|[km]w|load|torque|pressure|press|vib\w*"
        r"|volt\w*|freq\w*|hz|rate|level|position|valve|pitch|rain\w*|[fpl][it]c?(?= ?\d)"
    )
    """A measurement that is legitimately 0 while the machine is idle."""
    MEASUREMENT = rf"{TEMPERATURE}|{RESTS_AT_ZERO}|humidity|concentration|thickness|ph|rms"
    SETTING = r"set ?point|sp|set|target|ref|reference|limit|cmd|command|demand|mode|status|state"
    RUNNING_TOTAL = (
        r"total[iy][sz]\w+|cum|cumul\w+|accum\w+|odo\w*|hours|hrs|run ?time|uptime|[kmg]?wh"
        r"|[km]v(?:ar?)h|counter"
    )
    """A quantity that is almost always cumulative."""
    TOTAL = rf"{RUNNING_TOTAL}|total|tot|sum"
    COUNT = r"count|cnt|energy|meter|starts|cycles|minutes|seconds|remaining"
    DIRECTION = (
        r"\w*direction|w?dir|heading|azimuth|compass"
        r"|(?:yaw|nacel\w*) (?:pos|position|angle|orientation)"
    )
    ANGLE = rf"{DIRECTION}|angle|phase|yaw|deg|degrees|rad"

    def matches(self, name: str) -> bool:
        words = " ".join(split_words(re.sub(r"°\s*(?=[CF])", " deg ", name)))
        return bool(re.search(rf"\b(?:{self.value})(?![^\W\d])", words))


def is_temperature(name: str) -> bool:
    """Return whether `name` is that of a measured temperature, as opposed to its setpoint."""
    return NameHint.TEMPERATURE.matches(name) and not NameHint.SETTING.matches(name)
