"""The commands that manage the predictor of answer lengths.

`label_answer_lengths` measures real answers' lengths, and `train_evaluate_forget` fits the
predictor to such labels, scores it, or resets what it learned while serving. The work is done in
`workloads.predictor_eval`.
"""
