"""Softmax, its relatives and cross-entropy: functions of rows, with their gradients."""
