"""StableToken: Voting-LFQ inside Whisper, trained for noise-aware consensus."""
