"""A small tokenizer, which spares a test the logits of a real one's vocabulary."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TEXT = """User: tidy the table, State: 1 2; Assistant: go to the red block, carry the blue block to
the bin, go home. Previous memory: I have the block. Completed subtask: nothing is done. Task
Action"""
KEYS = ["language.bos=<bos>", "language.eos=<eos>", "model.vocabulary=1024"]


def write_tokenizer(folder):
    """Gives the overrides that use it."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<pad>", "<eos>", "<bos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT, "Assistant", "Completed"], trainer)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    return [f"language.tokenizer.source={folder}", *KEYS]
