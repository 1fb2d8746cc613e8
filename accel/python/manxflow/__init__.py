"""libmanxflow: describe a service's datacenter tax once, as a trace.

accel/README.md is the manual.

Bytes go through a trace as they are. Any other value is a message, and so is a `Message`.
"""

from .flow import Flow, Framing, Result, Trace
from .native import FlowError, Origin, Status
from .values import Message

__all__ = ["Flow", "FlowError", "Framing", "Message", "Origin", "Result", "Status", "Trace"]
