"""Trains a draft head on live requests, and judges and saves its candidates."""
