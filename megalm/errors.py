"""The error that is shown to users without a traceback."""


class UserError(Exception):
    """A mistake that the user can fix. The message names the cause, and suggests a valid value."""


class ResumableError(UserError):
    """All ranks raise it together, while the weights are those of a complete step. The trainer saves that step."""
