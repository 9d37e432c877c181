"""Every error that warmcell raises on purpose. Each message names the cause and, if there is one, the fix.

WarmcellError
├── InvalidInput      a setting, recipe or request is wrong
├── NotFound          no such image, kernel or session
├── LimitExceeded     a stated limit was reached
├── HostError         this host lacks something
├── BuildError        an image or template could not be built
├── IntegrityError    something stored has changed, and is refused
├── MachineError      a VMM failed
│   └── LinkError     its guest broke the protocol, or went silent
├── GuestError        the guest could not do what was asked
└── KernelDead        the kernel has ended
"""


class WarmcellError(Exception):
    pass


class InvalidInput(WarmcellError):
    pass


class NotFound(WarmcellError):
    pass


class LimitExceeded(WarmcellError):
    pass


class HostError(WarmcellError):
    pass


class BuildError(WarmcellError):
    pass


class IntegrityError(WarmcellError):
    pass


class MachineError(WarmcellError):
    pass


class LinkError(MachineError):
    pass


class GuestError(WarmcellError):
    pass


class KernelDead(WarmcellError):
    pass
