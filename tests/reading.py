"""A job's data with no training: one process reads for all its replicas."""

import json
from types import SimpleNamespace

from torchtitan.components.data import GrainDataLoader

from tests.harness import DEMO, flags
from titan_elastic.config.resolve import resolve
from titan_elastic.launch.settings import read_settings
from titan_elastic.protocol.progress import Progress
from titan_elastic.titan.data.loaders import build_dataloader
from titan_elastic.titan.models.tokenizer import ByteTokenizer

CONTEXT = 8
ONE_RANK = SimpleNamespace(gather=lambda own: [own])


def numbered(path, lengths, first):
    """Writes documents of token ids, all different and from `first` on. Gives those that a model would be fed."""
    documents = []
    for length in lengths:
        documents.append(list(range(first, first := first + length)))
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": document}) + "\n" for document in documents))
    return {token for document in documents for token in document[:-1]}


class Reading:
    def __init__(self, folder):
        self.folder = folder
        self.events = []
        self.streams = None

    def launch(self, given=None, readers=1, tokens=16, recipe=None, context=CONTEXT, ranks=1):
        """Goes on from the last launch, as if through a checkpoint. `recipe` is a GrainDataLoader's config."""
        given = {"job.dump_folder": self.folder, "fault_tolerance.group_size": readers} | (given or {})
        settings = resolve(read_settings(["--job.config_file", str(DEMO), *flags(given)]), 1, print)
        if recipe:
            settings = settings.having(settings.sources._replace(given=(), recipe=recipe))
        config = build_dataloader(recipe or GrainDataLoader.Config(dataset=None), settings, 10**6)
        self.arguments = {"max_context_length": context, "num_tokens_per_microbatch": tokens}
        self.arguments["tokenizer"] = ByteTokenizer.Config().build()
        streams = config.build(dp_world_size=ranks, dp_rank=0, **self.arguments)
        history = SimpleNamespace(emit=self._note)
        stops = SimpleNamespace(reason_to_stop_waiting=lambda: None)
        monitor = SimpleNamespace(tick=lambda: None)
        self.process = SimpleNamespace(settings=settings, history=history, stops=stops, monitor=monitor)
        if self.streams:
            self.streams.close()
            stored = json.loads(json.dumps(self.streams.state_dict()))
            streams.load_state_dict(streams.fitted(stored, self.process, Progress()))
        self.streams, self.readers, self.loader = streams, readers, config.loader
        return self

    def _note(self, name, **fields):
        """Leaves out the notice of a slow read, which only says how busy the machine is."""
        if not fields.get("reason", "").startswith("A read has not returned"):
            self.events.append({"event": name} | fields)

    def resize(self, readers):
        """Has the next step use a new deal, as in a job that runs on."""
        self.streams.deal(readers, ONE_RANK)
        self.readers = readers

    def step(self, shares=None, count=1):
        """Commits, and gives the batches."""
        taken = self.streams.take(range(self.readers) if shares is None else shares, count, self.process)
        self.streams.advance([json.loads(json.dumps(self.streams.note(taken)))])
        return taken.batches

    def tokens(self, steps=1, shares=None):
        return [
            t for _ in range(steps) for batch in self.step(shares) for t in batch.input[~batch.padding_mask].tolist()
        ]
