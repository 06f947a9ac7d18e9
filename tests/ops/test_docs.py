from docs.generate_operators import PAGE, page


def test_the_list_of_operators_is_current():
    assert PAGE.read_text() == page(), "run `make docs`"
