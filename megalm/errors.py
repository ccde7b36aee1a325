"""The error that is shown to users without a traceback."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause, and a value that would do."""
