import argparse
from typing import cast

from dsw_agent import exit_codes, protocol
from dsw_agent.cli import arguments
from dsw_agent.client.connection import ask
from dsw_agent.client.lease import user_name
from dsw_agent.errors import AgentError
from dsw_agent.text import say

# A run can ask again under a new id while its last slot is looked up.
_MAX_ROUNDS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument(
        "id", nargs="?", type=_id, metavar="ID", help="as `dsw-agent status` shows it"
    )
    which.add_argument(
        "--user", metavar="NAME", help="all slots and requests of this user, as `status` names them"
    )
    parser.add_argument(
        "--reason", type=arguments.note, metavar="TEXT", help="the cancelled user sees it"
    )


def main(args: argparse.Namespace) -> int:
    if args.user is not None:
        return _cancel_user(args.user, args.reason)
    _cancel(args.id, args.reason)
    return 0


def _cancel(id_: int, reason: str | None) -> None:
    question = protocol.CancelOp(op="cancel", id=id_, user=user_name())
    if reason:
        question["reason"] = reason
    answer = ask(question)
    if answer["lingered"]:
        say(f"the window no longer stays open after slot {id_}.")
    else:
        say(f"told slot {id_} to stop." if answer["held"] else f"cancelled request {id_}.")


def _cancel_user(name: str, reason: str | None) -> int:
    tried: set[int] = set()
    exit_code = 0
    for _ in range(_MAX_ROUNDS):
        slots = _slots()
        ids = [slot["id"] for slot in slots if slot["user"] == name and slot["id"] not in tried]
        if not (ids or tried):
            users = ", ".join(sorted({slot["user"] for slot in slots})) or "nobody"
            raise AgentError(f"{name!r} has no slot and no request. `status` shows: {users}.")
        tried.update(ids)
        for id_ in ids:
            try:
                _cancel(id_, reason)
            except AgentError as error:
                if error.code != "unknown_id":  # else it has just ended by itself
                    say(str(error))
                    exit_code = exit_codes.FAILED
    return exit_code


def _slots() -> list[protocol.Slot]:
    """The end of the queue first, so that no cancel gives the same user's next request a slot."""
    status = cast(protocol.Status, ask(protocol.StatusOp(op="status")))
    return [*reversed(status["queue"]), *status["holders"], *filter(None, [status["lingering"]])]


def _id(text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise argparse.ArgumentTypeError(f"{text!r} is not an id: give a number from `status`")
    return int(text)
