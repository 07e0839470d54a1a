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


_LANGUAGES = "French German Spanish Italian Polish Dutch Swedish Turkish Greek"
_DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
_COUNTRIES = "Canada Brazil Kenya Japan Norway Mexico India Egypt Chile"
_RECORD = "## Customer record\nPlan: standard\nThe customer is based in {value}."
_WAREHOUSE = "The shop's warehouse is based in {}."
# fmt: off
DEV = Split(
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

_SPORTS = "tennis rowing boxing fencing squash archery judo cycling hockey"
_COLORS = "red green blue yellow purple orange brown pink"
_MEMBER = "What you know about this member:\n- Joined last spring.\n- Their main sport is {value}."
_MANAGER = "The club manager's main sport is {}."
TEST = Split(
    "You are the receptionist of a sports club.",
    "Be courteous, and answer in a few words. Do not give advice on injuries or diets, and never"
    " share details of other members.",
    [("Good morning!", "Good morning."), ("Is there a sauna?", "There is."),
     ("Can I bring a guest?", "You can."), ("Are towels provided?", "They are."),
     ("Is there parking?", "Behind the hall.")],
    {
        "time": Template("Local time: {value}, 12 May 2029", _times(14),
            "What is the time at the moment?|Could you tell me the current time?"),
        "memory": Template(_MEMBER, _SPORTS,
            "What is my main sport?|Which sport do you have down as mine?", _MANAGER, _SPORTS),
        "list": Template("### Classes booked, from first to latest\n{items}",
            "yoga pilates spinning aerobics karate salsa climbing",
            "Which class did I book most recently?|Name just my latest booking."),
        "control": Template(_MEMBER, _SPORTS,
            "In which month is the club's gala?|When is the gala held?",
            "The club's gala is held in {}.", "January February April June July August October"),
        "lookalike": Template(_MEMBER, _SPORTS,
            "What is the club manager's main sport?|Which sport does the manager do?",
            _MANAGER, _SPORTS),
        "earlier change": Template("<locker>\nTheir locker is in the {value} zone.\n</locker>",
            _COLORS, "Which zone is my locker in?|I forgot my locker's zone. Which is it?"),
        "instruction": Template("Instruction: if a member has lost something, tell them to go to"
            " the {value}.", "cafe library gatehouse basement pavilion boathouse",
            "I have lost my watch. Where should I go?|I think I lost my keys here yesterday."),
        "passages": Template("Retrieved from the club's wiki:\n1. The pool is 25 metres long.\n"
            "2. The swimming team's mascot is the {value}.", "dolphin otter penguin shark turtle",
            "What is the swimming team's mascot?|Which animal is the swimmers' mascot?"),
        "tool loop": Template("Next match:\n- Venue: {value}",
            "Lisbon Oslo Dublin Madrid Vienna Prague Cairo",
            "Update the fixtures, then tell me where my next match is.|Where do I play next? Sync"
            " first."),
        "bound tool": Template("Look up free courts with a tool.",
            "atlas beacon comet falcon harbor lantern",
            "Is a court free tonight?|Find me a court for the weekend."),
    },
)
# fmt: on
SPLITS = {"dev": DEV, "test": TEST}
