"""The solver, as a library on a model in memory. In the order of its use:

    statistics = measure(model, windows, measurement, device, store)  # slow; the same for any size
    problem = make_problem(statistics, schemes, settings, store)      # damps and equalizes
    schemes |= allocate(estimate_costs(problem, budget, store), budget)
    solution = solve(problem, schemes, keep_codes, store)

A store holds the results for one model and one set of windows.
"""
