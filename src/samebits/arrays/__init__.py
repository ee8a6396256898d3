"""Dtypes, trees and memory of any array library."""
