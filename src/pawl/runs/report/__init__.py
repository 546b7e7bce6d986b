"""The report: one offline HTML page, built from nothing but what is in a run folder. None of this needs torch."""
