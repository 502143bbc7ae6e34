"""SCTK's sclite and rover, behind wrappers that let no utterance or word go missing, and statistics."""
