"""Metrics and their intervals, against scipy, scikit-learn, sacrebleu and hand counts."""

import numpy as np
import pytest
import sacrebleu
from scipy import stats
from sklearn import metrics

from tuneline.evaluation.baselines import unigram_log_probs
from tuneline.evaluation.classes import class_report, class_scores
from tuneline.evaluation.entities import entity_f1
from tuneline.evaluation.intervals import means
from tuneline.evaluation.tokens import token_loss
from tuneline.evaluation.translations import translation_scores
from tuneline.evaluation.verdicts import judged


def assert_as_scipy(interval, samples, statistic):
    options = {"paired": True, "vectorized": False, "method": "percentile", "n_resamples": 1500, "rng": 0}
    low, high = stats.bootstrap(samples, statistic, **options).confidence_interval
    assert interval == pytest.approx([low, high], abs=0.08 * (high - low))


def test_a_paired_change_has_scipys_interval_and_is_far_narrower_than_either_score():
    random = np.random.default_rng(0)
    before = random.normal(size=300)
    after = before + random.normal(0.05, 0.1, size=300)
    scores = means(gain=after)
    assert_as_scipy(scores.intervals()["gain"], (after,), np.mean)
    change = scores.intervals(since=means(gain=before))["gain"]
    assert_as_scipy(change, (before, after), lambda first, second: second.mean() - first.mean())
    assert (judged("gain", change, 300), judged("loss", change, 300)) == ("better", "worse")
    assert judged("gain", [-0.1, 0.2], 300) == judged("gain", change, 2) == "within noise"


def test_intervals_cover_the_truth_about_95_times_in_100():
    random = np.random.default_rng(1)
    scores = means(**{str(trial): random.random(200) < 0.7 for trial in range(600)})
    assert 0.92 < np.mean([low <= 0.7 <= high for low, high in scores.intervals().values()]) < 0.975


def test_loss_is_a_mean_over_tokens_and_a_row_is_resampled_whole():
    scores = token_loss(np.array([0, 0, 1]), [np.array([-1.0]), np.array([-1.0, -1.0]), np.array([-5.0])])
    assert scores.values == pytest.approx({"loss": 2.0, "perplexity": np.exp(2)})
    assert set(scores.draws["loss"]) == {1.0, 2.0, 5.0}


def test_class_metrics_equal_scikit_learns():
    random = np.random.default_rng(2)
    true = random.choice(3, 200, p=[0.6, 0.3, 0.1])
    predicted = np.where(random.random(200) < 0.7, true, random.integers(3, size=200))
    scores = class_scores(predicted, true, 4) | class_report(predicted, true, ["a", "b", "c", "never"])

    def macro_f1(true, predicted):
        return np.mean(
            [
                2 * ((true == c) & (predicted == c)).sum() / ((true == c).sum() + (predicted == c).sum())
                for c in range(3)
            ]
        )

    assert scores.values == pytest.approx(
        {"accuracy": (true == predicted).mean(), "macro_f1": macro_f1(true, predicted)}
    )
    assert_as_scipy(scores.intervals()["macro_f1"], (true, predicted), macro_f1)
    assert scores.details["confusion"][0][1] == ((true == 0) & (predicted == 1)).sum()
    assert scores.details["classes"]["c"]["recall"] == metrics.recall_score(true, predicted, average=None)[2]


def test_entity_f1_by_hand():
    true = [["B-PER", "I-PER", "O", "B-LOC"], ["B-ORG", "B-ORG"]]
    predicted = [["B-PER", "O", "O", "I-LOC"], ["B-ORG", "I-ORG"]]  # of 3 entities claimed and 4 real, 1 is right
    assert entity_f1(predicted, true).values == pytest.approx({"entity_f1": 2 / 7})


def test_bleu_and_chrf_equal_sacrebleus():
    outputs, references = (
        ["el gato está en la casa .", "me gusta mucho leer", ""],
        ["el gato está en casa.", "me gusta leer", "hola"],
    )
    expected = {
        "bleu": sacrebleu.corpus_bleu(outputs, [references]).score,
        "chrf": sacrebleu.corpus_chrf(outputs, [references]).score,
    }
    assert translation_scores(outputs, references).values == pytest.approx(expected)


def test_unigrams_by_hand():
    np.testing.assert_allclose(np.exp(unigram_log_probs([np.array([0, 0]), np.array([1])], 3)), [3 / 6, 2 / 6, 1 / 6])
