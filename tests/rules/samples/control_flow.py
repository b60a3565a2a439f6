"""Subgraphs and containers need more than one node."""

SAMPLES = []
TESTED_ELSEWHERE = {
    **dict.fromkeys(("If", "Loop", "Scan"), "test_control_flow.py"),
    **dict.fromkeys(("SequenceAt", "SequenceConstruct", "SequenceErase", "SequenceInsert"), "test_sequences.py"),
    **dict.fromkeys(("ConcatFromSequence", "SplitToSequence", "Optional", "OptionalGetElement"), "test_sequences.py"),
}
