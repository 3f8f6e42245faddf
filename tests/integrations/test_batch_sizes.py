"""Arguments with multiplied batch sizes, beside those that their class makes of the totals."""

import logging
from dataclasses import dataclass

import pytest

import fxdp
from fxdp.integrations.batch_sizes import multiply_batch_sizes
from tests.integrations.support import arguments

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")


@dataclass
class Deriving(transformers.TrainingArguments):
    queue_length: int | None = None
    tokens_per_batch: int = 0

    def __post_init__(self):
        super().__post_init__()
        logging.getLogger(__name__).warning("constructed")
        if self.per_device_train_batch_size > 8:
            raise ValueError("the queue is too short")
        self.queue_length = self.queue_length or 10 * self.per_device_train_batch_size
        self.tokens_per_batch = 128 * self.per_device_train_batch_size
        self.learning_rate *= self.per_device_train_batch_size / 256
        self.tag = f"rows-{self.per_device_eval_batch_size}"


class WithOwnInit(transformers.TrainingArguments):
    def __init__(self, *args, alpha=0.5, **kwargs):
        super().__init__(*args, **kwargs)
        self.alpha, self.negatives = alpha, self.per_device_train_batch_size - 1


class WithRequiredArgument(Deriving):
    def __init__(self, *args, teacher, **kwargs):
        super().__init__(*args, **kwargs)
        self.teacher = teacher


def assert_follows(kind, folder, **options):
    args, expected = (arguments(kind, folder, rows, use_cpu=True, **options) for rows in (2, 6))
    multiply_batch_sizes(args, 3)
    for name, value in vars(expected).items():
        if isinstance(value, (int, float, str)):
            assert getattr(args, name) == pytest.approx(value), name


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (Deriving, {}),
        (Deriving, {"queue_length": 7}),
        (WithOwnInit, {"alpha": 0.25}),
        (WithRequiredArgument, {"teacher": "large"}),
    ],
)
def test_derived_settings_follow_and_given_ones_stay(tmp_path, kind, options):
    assert_follows(kind, tmp_path, **options)


@pytest.mark.parametrize("name", ["GRPOConfig", "RLOOConfig"])
@pytest.mark.parametrize("options", [{}, {"gradient_accumulation_steps": 3}, {"steps_per_generation": 4}])
def test_the_generation_batch_follows(tmp_path, name, options):
    assert_follows(getattr(pytest.importorskip("trl"), name), tmp_path, num_generations=2, **options)


def test_a_setting_that_was_assigned_later_stays_and_nothing_is_logged_again(tmp_path, caplog):
    args = arguments(Deriving, tmp_path, 2, use_cpu=True)
    args.tag, args.tokens_per_batch = "mine", 5
    multiply_batch_sizes(args, 2)
    assert (args.tag, args.tokens_per_batch, args.queue_length) == ("mine", 5, 40)
    assert caplog.messages.count("constructed") == 1


def test_a_total_that_the_class_refuses_changes_nothing(tmp_path):
    args = arguments(Deriving, tmp_path, 4, use_cpu=True)
    with pytest.raises(fxdp.FxdpError, match=r"12 rows for training .* Deriving refuses: the queue is too short"):
        multiply_batch_sizes(args, 3)
    assert args.per_device_train_batch_size == 4
