"""One module for each defect of Inductor that needs no kernel of ours."""
