"""Writes digits.csv: scikit-learn's handwritten digits, and the bars that a seven-segment display lights for each."""

from pathlib import Path

from sklearn.datasets import load_digits

DIGITS_BY_BAR = {
    "top": "02356789",
    "upper_left": "045689",
    "upper_right": "01234789",
    "middle": "2345689",
    "lower_left": "0268",
    "lower_right": "013456789",
    "bottom": "0235689",
}

if __name__ == "__main__":
    table = load_digits(as_frame=True).frame.rename(columns={"target": "digit"})
    for bar, digits in DIGITS_BY_BAR.items():
        table[bar] = ["on" if str(digit) in digits else "off" for digit in table.digit]
    table.to_csv(Path(__file__).with_name("digits.csv"), index=False)
