def error(predicted, wanted):
    return (predicted - wanted).square().mean()
