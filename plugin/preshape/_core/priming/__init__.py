"""Primes stages and gives the compiler its hints, as pp/protocol/prime decides."""
