"""An interactive request's wait while every slot has background work, beside a bare llama-server. Exits 1 on a miss.

Both stay up and take turns with the same load. Each slot's client sends replies one after another, and a question comes
at fixed times meanwhile. The throughput is all replies' tokens over the time until the last one has ended.
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import mean, median

import httpx

from hostler.cli import prompts
from running import Reply, answers, client, conclude, free_port, hostler, llama_server_command, running, stream_reply
from support import real

SLOTS = 4
CONTEXT = 8192
REPLIES_PER_SLOT = 2
BACKGROUND_TOKENS = 400
QUESTIONS = 4
QUESTION_TOKENS = 32
SECONDS_BETWEEN_QUESTIONS = 2


def ask(http: httpx.Client, messages: list, tokens: int, **fields) -> Reply:
    return stream_reply(
        http, "m", messages, tokens, temperature=0.8, seed=1, logit_bias={real.END_OF_REPLY: -100}, **fields
    )


def one_round(http: httpx.Client, stories: list, questions: list) -> tuple[float, float, bool]:
    """Returns the questions' mean time to their first token, the tokens a second, and whether all were whole."""

    def question(number: int) -> Reply:
        time.sleep((number + 1) * SECONDS_BETWEEN_QUESTIONS)
        return ask(http, questions[number], QUESTION_TOKENS)

    began = time.monotonic()
    with ThreadPoolExecutor(SLOTS) as batch, ThreadPoolExecutor(QUESTIONS) as people:
        batch_replies = batch.map(lambda story: ask(http, story, BACKGROUND_TOKENS, service_tier="flex"), stories)
        quick = list(people.map(question, range(QUESTIONS)))
        long = list(batch_replies)
    seconds = time.monotonic() - began
    tokens = sum(reply.usage["completion_tokens"] for reply in quick + long)
    are_whole = all(reply.usage["completion_tokens"] == BACKGROUND_TOKENS for reply in long)
    return mean(reply.ttft_seconds for reply in quick), tokens / seconds, are_whole


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    random.seed(0)
    port = free_port()
    model = real.model(real.Q8)
    command = llama_server_command(port, "--model", model, "--parallel", SLOTS, "--ctx-size", CONTEXT, "--kv-unified")
    results = {"bare": [], "Hostler": []}
    with (
        running(command, answers(port, "/health")),
        client(port) as bare,
        hostler(models={"m": {"source": model, "context": CONTEXT, "parallel": SLOTS}}) as proxied,
    ):
        ways = [("bare", bare), ("Hostler", proxied)]
        for _, http in ways:
            stream_reply(http, "m", "Hello", 8)
        for _ in range(rounds):
            stories = [prompts.prose(100)["messages"] for _ in range(SLOTS * REPLIES_PER_SLOT)]
            questions = [prompts.prose(20)["messages"] for _ in range(QUESTIONS)]
            for way, http in ways:
                results[way].append(one_round(http, stories, questions))
                print(way, "{:.2f} s to the first token, {:.0f} tokens/s".format(*results[way][-1]), flush=True)
            ways.reverse()
        records = proxied.get("/hostler/requests").json()["requests"]
    print(sum(each["outcome"] == "paused" for record in records for each in record["attempts"]), "pauses")

    pairs = list(zip(results["Hostler"], results["bare"], strict=True))
    wait = median(ours[0] / theirs[0] for ours, theirs in pairs)
    throughput = median(ours[1] / theirs[1] for ours, theirs in pairs)
    conclude(
        {
            f"the wait is {wait:.2f} of the bare engine's, at most 0.2": wait <= 0.2,
            f"the throughput is {throughput:.2f} of it, at least 0.85": throughput >= 0.85,
            "every background reply is whole": all(ours[2] for ours, _ in pairs),
        }
    )


if __name__ == "__main__":
    main()
