"""What a client and the server's log are told of a failed request."""

import logging
import traceback

from paceline.errors import PacelineError

logger = logging.getLogger(__name__)


def explain(error: BaseException, client: str, quietly: bool = False) -> str:
    """The client's text. A traceback, which shows the server's paths and code, goes to the log alone."""
    if isinstance(error, PacelineError):
        text = str(error)[:2000]
        if not quietly:
            # It quotes the client's names, which mustn't steer a terminal or forge a line.
            logger.warning("%s: %s", client, "".join(c if c.isprintable() else "?" for c in text))
        return text
    logger.error("%s: the policy has failed.\n%s", client, "".join(traceback.format_exception(error)))
    return f"The policy has failed with {type(error).__name__}. The server's log has the details."
