import argparse

from dsw_agent import protocol
from dsw_agent.cli import arguments
from dsw_agent.client.connection import ask
from dsw_agent.client.lease import user_name
from dsw_agent.text import say


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", type=_id, metavar="ID", help="as `dsw-agent status` shows it")
    parser.add_argument(
        "--reason", type=arguments.note, metavar="TEXT", help="the cancelled user sees it"
    )


def main(args: argparse.Namespace) -> int:
    question = protocol.CancelOp(op="cancel", id=args.id, user=user_name())
    if args.reason:
        question["reason"] = args.reason
    answer = ask(question)
    if answer["lingered"]:
        say(f"the window no longer stays open after slot {args.id}.")
    else:
        say(f"told slot {args.id} to stop." if answer["held"] else f"cancelled request {args.id}.")
    return 0


def _id(text: str) -> int:
    if not text.isdecimal() or len(text) > 18:
        raise argparse.ArgumentTypeError(f"{text!r} is not an id: give a number from `status`")
    return int(text)
