import itertools
import multiprocessing
import pickle
import random

import numpy as np
import pytest
import torch

from maxent_lightning.config.data import LoaderConfig, PromptConfig, SourceConfig
from maxent_lightning.data import PromptDataModule
from maxent_lightning.errors import UsageError


@pytest.fixture
def stream_of(tokenizer, rows):
    def stream_of(source, streaming=False, **loader):
        source = SourceConfig(rows(source) if isinstance(source, int) else source, streaming=streaming)
        data = PromptDataModule(source, prompt=PromptConfig("no"), prompts_per_rollout=3, loader=LoaderConfig(**loader))
        data.setup("fit", tokenizer)
        return data.stream

    return stream_of


def answers(prompts):
    return [prompt.columns["answer"] for prompt in prompts]


def rest_of_pass(stream):
    return [answers(prompts) for prompts in iter(stream.next_rollout, [])]


def test_only_prompts_handed_out_move_the_position(stream_of):
    stream = stream_of(8, shuffle=False)
    assert (answers(stream.peek_rollout()), stream.epoch) == ([0, 1, 2], 0)
    assert (answers(stream.next_rollout()), answers(stream.take(1))) == ([0, 1, 2], [3])
    assert (answers(stream.peek_rollout()), stream.epoch) == ([4, 5, 6], 0.5)
    resumed = stream_of(8, shuffle=False)
    resumed.load_state_dict(stream.state_dict())
    assert rest_of_pass(resumed) == rest_of_pass(pickle.loads(pickle.dumps(stream))) == [[4, 5, 6], [7]]
    assert (resumed.take(5), resumed.epoch) == ([], 1)


@pytest.mark.parametrize("streaming", [False, True])
def test_drop_last(stream_of, streaming):
    stream = stream_of(8, streaming, shuffle=False, drop_last=True)
    assert rest_of_pass(stream) == [[0, 1, 2], [3, 4, 5]]
    assert (stream.rollouts_per_epoch, stream.epoch) == ((None, 0) if streaming else (2, 1))
    with pytest.raises(UsageError, match="drop_last leaves no rollout: there are 2"):
        stream_of(2, streaming, drop_last=True).next_rollout()


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_workers_change_neither_the_order_nor_the_global_generators(stream_of, streaming):
    def two_passes(stream):
        first = answers(stream.take(4))
        stream.start_pass(1)
        return first, rest_of_pass(stream)

    def generator_states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    states, others = generator_states(), set(multiprocessing.active_children())
    stream = stream_of(20, streaming, num_workers=2, prefetch_factor=1, persistent_workers=True)
    assert two_passes(stream) == two_passes(stream_of(20, streaming))
    assert len(set(multiprocessing.active_children()) - others) == (1 if streaming else 2)
    assert stream._loader.prefetch_factor == 1
    assert generator_states() == states


class Endless:
    """A stream with a bad row well after its start."""

    def __iter__(self):
        return ({"problem": "" if index == 300 else "q", "answer": index} for index in itertools.count())


def test_an_endless_stream_is_shuffled_and_survives_a_late_bad_row(stream_of, caplog):
    taken = answers(stream_of(Endless()).take(1024))
    assert taken != sorted(taken) == [index for index in range(1025) if index != 300]
    assert "row 301, because the prompt is empty" in caplog.text


def test_a_stream_that_starts_with_a_bad_row_stops_at_setup(stream_of, rows):
    with pytest.raises(UsageError, match="row 3"):
        stream_of([*rows(2), {"problem": ""}], streaming=True)


def test_resuming_on_data_of_another_size_is_refused(stream_of):
    with pytest.raises(UsageError, match="trained on 8 prompts, and the training data is now 9 prompts"):
        stream_of(9).load_state_dict(stream_of(8).state_dict())
