"""The error that is shown to users without a traceback."""


class UserError(Exception):
    """A mistake that the user can fix. The message names the cause, and suggests a valid value."""
