"""Fine-tunes MiniLM on mtia. It downloads the weights (90 MB).

tools/bazel run //tests/peers/device:real_weights_test -- -s -k minilm
"""

import pytest
import transformers
from fine_tuning import check_gradients, check_only_batch_and_loss_cross


@pytest.mark.parametrize("check", [check_gradients, check_only_batch_and_loss_cross])
def test_minilm(mtia, check):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    check(transformers.BertForSequenceClassification.from_pretrained(name), mtia, (8, 32))
