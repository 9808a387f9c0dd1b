"""The HTTP status of each kind of error, for the server to send and the client to read."""

from opserve import errors

STATUSES: dict[type[errors.OpserveError], int] = {
    errors.BadRequest: 400,
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.TooLarge: 413,
    errors.InvalidModel: 422,
    errors.WorkerDied: 500,
    errors.Unavailable: 503,
    errors.DeadlineExceeded: 504,
}


def status_of(error: errors.OpserveError) -> int:
    return next((STATUSES[kind] for kind in type(error).__mro__ if kind in STATUSES), 500)
