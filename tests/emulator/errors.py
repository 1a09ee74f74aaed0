"""What the emulator raises. A card would let most of these through, and give a wrong answer."""


class EmulatorError(AssertionError):
    """A fault in the code under test. Its message names the kernel or the library call."""


class AddressError(EmulatorError):
    """An access that is out of bounds, misaligned, or to memory that is freed or another card's."""


class UninitialisedError(EmulatorError):
    """A read of memory that nothing has written."""


class ReadOnlyError(EmulatorError):
    """A write to an array that was passed to `Machine.protect`."""


class RaceError(EmulatorError):
    """Two accesses, one of them a write, that no barrier, event or wait puts in order."""


class BarrierError(EmulatorError):
    """A barrier, shuffle or vote that some of its threads never reach."""


class LaunchError(EmulatorError):
    """A module, launch or call that the driver would refuse, or a kernel that trapped."""


class LibraryError(EmulatorError):
    """A call that cuBLAS or cuSOLVER would refuse, loop over, or answer with nonsense."""
