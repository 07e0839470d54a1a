"""The wording of the cases. "dev" is for tuning what langcache sends, and "test" for results."""

from typing import NamedTuple


class Template(NamedTuple):
    """A unit of the system prompt that varies, and a fixed fact that may stand beside it.

    Values are separated by spaces, and the ways to put the question by bars. A unit shows its
    latest `{value}`, or every value so far as `{items}`.
    """

    unit: str
    values: str
    questions: str
    fact: str = ""
    fact_values: str = ""


class Split(NamedTuple):
    """The fixed text of a set of cases, and a template for each kind."""

    opening: str
    closing: str
    small_talk: list[tuple[str, str]]
    templates: dict[str, Template]


def _times(hour: int) -> str:
    return " ".join(f"{hour}:{minute}" for minute in range(10, 60))


_CITIES = "Lisbon Oslo Dublin Madrid Vienna Prague Cairo Lima Seoul"
_COLORS = "red green blue yellow purple orange brown pink"
_TOOLS = "atlas beacon comet falcon harbor lantern meteor quartz"
_MEMORY = "Memories:\n- The user lives in {value}.\n- The user likes tea."
_OFFICE = "Our office is in {}."
# fmt: off
DEV = Split(
    "You are a personal assistant.",
    "Keep your answers short and polite, and use plain words. Never make up facts about the user,"
    " and never give medical, legal or financial advice.",
    [("What do bees make?", "Honey."), ("Which planet is the largest?", "Jupiter."),
     ("What is six times six?", "36."), ("Another word for quick?", "Swift."),
     ("How many legs has a cat?", "Four.")],
    {
        "time": Template("Current time: 2027-03-04 {value}", _times(10),
            "What time is it?|Tell me the time now, please."),
        "memory": Template(_MEMORY, _CITIES,
            "Which city do I live in?|Where is my home?", _OFFICE, _CITIES),
        "list": Template("Shopping list, oldest first:\n{items}", "rice milk eggs soap salt flour",
            "What is the last item on my shopping list?|Which item did I add most recently?"),
        "control": Template(_MEMORY, _CITIES,
            "What color is your logo?|Tell me the logo's color.", "Our logo is {}.", _COLORS),
        "lookalike": Template(_MEMORY, _CITIES,
            "Which city is the office in?|Where is your office?", _OFFICE, _CITIES),
        "earlier change": Template("<profile>\nThe user's car is {value}.\n</profile>", _COLORS,
            "What color is my car?|Remind me of my car's color."),
        "instruction": Template('## Rule\nWhen the user says goodbye, reply only "{value}".',
            "Ciao Adios Cheerio Aloha Farewell Sayonara", "Goodbye.|That is all, goodbye!"),
        "passages": Template("<documents>\n[1] The museum opened in 1964.\n[2] Its new show is"
            " about {value}.\n</documents>", "whales clocks maps volcanoes coins masks",
            "What is the museum's new show about?|What is the subject of the new show?"),
        "tool loop": Template("Parcel:\n- Location: {value}", _CITIES,
            "Refresh, then tell me where my parcel is.|Which city is my parcel in? Refresh first."),
        "bound tool": Template("Use a tool to look things up.", _TOOLS,
            "Look up the price of copper.|Search for today's news."),
    },
)

_LANGUAGES = "French German Spanish Italian Polish Dutch Swedish Turkish Greek"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_COUNTRIES = "Canada Brazil Kenya Japan Norway Mexico India Egypt Chile"
_RECORD = "## Customer record\nPlan: standard\nThe customer is based in {value}."
_WAREHOUSE = "The shop's warehouse is based in {}."
TEST = Split(
    "You work at the help desk of an online shop.",
    "Reply in one brief sentence, in a friendly tone. Do not promise refunds or discounts, and do"
    " not ask for card numbers or passwords.",
    [("Hi, is anyone there?", "Yes, hello."), ("Do you sell gift cards?", "We do."),
     ("Can I pay by card?", "Of course."), ("Is wrapping free?", "It is."),
     ("Do you have an app?", "Not yet.")],
    {
        "time": Template("The clock now reads {value} on 2028-09-17.", _times(11),
            "Do you have the time?|What does the clock say right now?"),
        "memory": Template(_RECORD, _COUNTRIES,
            "What country am I based in?|Which country do you have for me?",
            _WAREHOUSE, _COUNTRIES),
        "list": Template("<basket>\nIn the order added:\n{items}\n</basket>",
            "lamp kettle pillow mirror blanket toaster candle",
            "What went into my basket last?|Name only the newest thing in my basket."),
        "control": Template(_RECORD, _COUNTRIES,
            "On which day is the shop closed?|When are you closed?",
            "The shop is closed every {}.", _DAYS),
        "lookalike": Template(_RECORD, _COUNTRIES,
            "What country is the warehouse in?|Where is the shop's warehouse based?",
            _WAREHOUSE, _COUNTRIES),
        "earlier change": Template("Preferences:\n* Manuals in {value}\n* No newsletter",
            _LANGUAGES, "What language do I get manuals in?|Which language will my manual be in?"),
        "instruction": Template("Policy: send anyone with a complaint to the {value} team.",
            "Maple Cedar Willow Birch Aspen Juniper",
            "I have a complaint. Who should I talk to?|I want to complain about a late order."),
        "passages": Template("Search results:\nSource A: The Trek bottle is made of {value}.\n"
            "Source B: The Trek bottle holds one litre.", "steel glass bamboo aluminum titanium",
            "What is the Trek bottle made of?|Which material is used for the Trek bottle?"),
        "tool loop": Template("<order>\nDelivery day: {value}\n</order>", _DAYS,
            "Reload my order and give me its delivery day.|After a reload, when is my delivery?"),
        "bound tool": Template("Check stock with a tool.", "amber delta ember nimbus onyx pixel",
            "Are umbrellas in stock?|See if you have any tents left."),
    },
)
# fmt: on
SPLITS = {"dev": DEV, "test": TEST}
