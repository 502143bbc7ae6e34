"""The LLM with LoRA: its ESPnet task, beam search and confidences."""
