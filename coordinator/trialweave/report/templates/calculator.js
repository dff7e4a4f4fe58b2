"use strict";
{
  const sum = (values, each) => values.reduce((total, value, i) => total + each(value, i), 0);

  function interpolate(x, knots, heights) {
    const next = knots.findIndex((knot) => knot > x);
    if (next <= 0) return heights.at(next);
    const share = (x - knots[next - 1]) / (knots[next] - knots[next - 1]);
    return heights[next - 1] + share * (heights[next] - heights[next - 1]);
  }

  // A covariate's value is a number, the index of a level, or NaN where it is missing.
  const FACTORS = {
    Ramp({ low, high, falling, missing }, x) {
      if (Number.isNaN(x)) return missing;
      const height = x <= low ? 0 : x >= high ? 1 : (x - low) / (high - low);
      return falling ? 1 - height : height;
    },
    Levels: ({ levels, blank }, x) => Number(Number.isNaN(x) ? blank : levels.includes(x)),
    Curve: ({ knots, heights }, x) => (Number.isNaN(x) ? 0 : interpolate(x, knots, heights)),
    Column({ level, knots, order, center, scale, origin }, x) {
      if (Number.isNaN(x)) return NaN;
      if (level !== null) return (x === level) - origin;
      if (!order) return (x - center) / scale - origin;
      const [knot, before, last] = [knots[order - 1], knots.at(-2), knots.at(-1)];
      const cube = (at) => Math.max(x - at, 0) ** 3;
      const reach = (last - knot) / (last - before);
      const curved = cube(knot) - reach * cube(before) + (reach - 1) * cube(last);
      return curved / (last - knots[0]) ** 2 / scale - origin;
    },
  };

  // The effect, from scores that are combinations of the terms.
  const LINKS = {
    line: (scores, slopes) => sum(scores, (score, i) => score * slopes[i]),
    tanh: (scores, slopes) => LINKS.line([1, ...scores.map(Math.tanh)], slopes),
    strata: ([score], effects, points) => effects[sum(points, (point) => point < score)],
    kernels: ([score], effects, points) => interpolate(score, points, effects),
  };

  const designOf = (part, heights) => part.terms.map((term) => term.reduce((p, f) => p * heights[f], 1));
  const valueOf = (part, heights) => LINKS.line(designOf(part, heights), part.coefficients);
  const within = (x, low, high) => Math.min(Math.max(x, low), high);
  const expit = (x) => 1 / (1 + Math.exp(-x));

  // Each arm's chance, as analyses/risks.py has it.
  function controlOf({ mean, logistic, treated_share }, heights, difference) {
    const both = valueOf(mean, heights);
    const chance = (logistic ? expit(both) : both) - treated_share * difference;
    return within(chance, Math.max(-difference, 0), Math.min(1 - difference, 1));
  }

  function withTreatment(measure, control, effect) {
    if (measure === "log-odds-ratio") return expit(Math.log(control / (1 - control)) + effect);
    const treated = measure === "log-risk-ratio" ? control * Math.exp(effect) : control + effect;
    return Math.abs(treated - within(treated, 0, 1)) < 1e-9 ? within(treated, 0, 1) : NaN;
  }

  function evaluate(model, heights) {
    if (model.unknown.some((factor) => heights[factor] !== 0)) return [NaN, NaN];
    const odds = model.odds ? valueOf(model.odds, heights) : 0;
    const design = designOf(model, heights).map((x) => x * (1 - Math.tanh(odds / 2) ** 2));
    const { link = "line", loadings, points } = model.link ?? {};
    const scores = loadings?.[0].map((_, score) => sum(design, (x, i) => x * loadings[i][score]));
    const effect = LINKS[link](scores ?? design, model.coefficients, points);
    if (model.root === null) return [effect, NaN];
    const root = new Float32Array(Uint8Array.from(atob(model.root), (c) => c.charCodeAt(0)).buffer);
    const width = root.length / design.length;
    let variance = model.floor + model.relative * design[0] ** 2;
    for (let column = 0; column < width; column++) {
      variance += sum(design, (x, row) => x * root[row * width + column]) ** 2;
    }
    return [effect, variance];
  }

  // DerSimonian and Laird's random-effects mean, with the variance of a new trial's effect.
  function pooled(fits) {
    if (fits.length === 1) return fits[0];
    const mean = (between) => {
      const weights = fits.map(([, variance]) => 1 / (Math.max(variance, 1e-38) + between));
      const total = sum(weights, (w) => w);
      return [sum(weights, (w, i) => w * fits[i][0]) / total, weights, total];
    };
    const [common, weights, total] = mean(0);
    const excess = sum(weights, (w, i) => w * (fits[i][0] - common) ** 2) - (fits.length - 1);
    const between = excess > 0 ? (excess * total) / sum(weights, (w) => w * (total - w)) : 0;
    const [effect, , precision] = mean(between);
    return [effect, 1 / precision + between];
  }

  const NUMBER = /^[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?$/i;
  const MAYBE_THOUSANDS = /^[+-]?[1-9]\d{0,2}([.,])\d{3}$/;
  const DECIMAL_COMMA = (0.5).toLocaleString(navigator.language).includes(",");

  // A field's value, with a problem that stops the calculation or a caution that does not.
  // Fields are plain text, since a browser's number field drops the marks that it does not expect.
  function read(field) {
    if (field.options) return { value: field.value === "" ? NaN : Number(field.value) };
    const { name, missing, range, min, max, usual, whose = "the plan's" } = JSON.parse(field.dataset.rules);
    const text = field.value.normalize("NFKC").trim().replace(/[−–]/g, "-");
    if (text === "") return { value: NaN };
    const value = Number(text.replace(",", "."));
    if (!NUMBER.test(text) || !Number.isFinite(value)) {
      return { problem: `${name} must be a number, such as 45.5 or 45,5, with no thousands separator.` };
    }
    const [, mark] = text.match(MAYBE_THOUSANDS) ?? [];
    if (mark && (mark === "," || DECIMAL_COMMA) && text !== field.defaultValue) {
      const whole = text.replace(mark, "");
      return { problem: `${name} can be read in two ways. Type ${whole}, or ${text}0 for the decimal.` };
    }
    if (missing.includes(value)) {
      return { value: NaN, caution: `${text} is the plan's code for a missing ${name}.` };
    }
    if (value < min || value > max) {
      return { problem: `${name} is ${text}, outside ${whose} range (${range}).` };
    }
    const far = usual && (value < usual[0] || value > usual[1]);
    return { value, caution: far && `Few in the trials, if any, had ${name} near ${text}: do not rely on this estimate.` };
  }

  const all = (readings, key) => readings.map((each) => each[key]).filter(Boolean).join(" ");

  for (const form of document.querySelectorAll(".calculator")) {
    const data = JSON.parse(form.querySelector("script").textContent);
    const fields = [...form.querySelectorAll("[data-covariate]")];
    const output = form.querySelector("output");
    const baseline = form.querySelector(".baseline input");

    function calculate(readings, given, setting) {
      if (all(readings, "problem")) return { problem: all(readings, "problem") };
      const profile = [];
      fields.forEach((field, i) => (profile[field.dataset.covariate] = readings[i].value));
      const heights = data.factors.map((each) => FACTORS[each.kind](each, profile[each.covariate]));
      const [cate, variance] = pooled(setting.models.map((m) => evaluate(data.models[m], heights)));
      if (!Number.isFinite(cate)) {
        const blank = profile.some(Number.isNaN);
        return { problem: blank ? "Fill in every value." : "No trial could estimate this effect." };
      }
      const se = Math.sqrt(variance);
      const margin = (setting.multiple ?? NaN) * se;
      const held = (x) => (data.bound ? within(x, -data.bound, data.bound) : x);
      const [lower, upper] = [held(cate - margin), held(cate + margin)];
      const blank = Number.isNaN(given.value);
      const assumed = blank && !setting.prognosis && setting.average !== null;
      const control = assumed ? setting.average
        : blank && setting.prognosis ? controlOf(setting.prognosis, heights, held(cate)) : given.value / 100;
      const treated = withTreatment(data.measure, control, held(cate));
      return { cate: held(cate), se, lower, upper, control, treated, assumed };
    }

    function verdict(lower, upper, arms) {
      if (!Number.isFinite(lower)) return "";
      if (lower <= 0 && upper >= 0) return `No clear difference between ${arms[0]} and ${arms[1]}.`;
      const favoured = arms[Number(data.gain * lower < 0)];
      if (data.gain && !data.doubted.includes(favoured)) return `Favours ${favoured}.`;
      return `${lower > 0 ? "Higher" : "Lower"} with ${arms[0]} than with ${arms[1]}.`;
    }

    // Of a difference, the treated's is rounded so that the three numbers shown agree.
    function risks(control, treated, arms, decimals) {
      if (!Number.isFinite(control)) return "";
      if (!Number.isFinite(treated)) return "This effect cannot hold at that risk.";
      const rounded = (x) => Number((100 * x).toFixed(decimals));
      const other = data.ratio ? rounded(treated) : within(rounded(control) + rounded(treated - control), 0, 100);
      const [first, second] = [other, rounded(control)].map((x) => `${x.toFixed(decimals)}%`);
      return `${data.risk}: ${first} with ${arms[0]}, and ${second} with ${arms[1]}.`;
    }

    function show() {
      const readings = fields.map(read);
      fields.forEach((field, i) => field.setAttribute("aria-invalid", Boolean(readings[i].problem)));
      const given = baseline ? read(baseline) : { value: NaN };
      baseline?.setAttribute("aria-invalid", Boolean(given.problem));
      const setting = data.settings[form.querySelector(".site").selectedIndex];
      const arms = setting.arms ?? data.arms;
      const { problem, cate, se, lower, upper, control, treated, assumed } = calculate(readings, given, setting);
      Object.assign(output.dataset, { cate, se, lower, upper, control, treated });
      const digits = (data.risk ? 1 : 2) - Math.floor(Math.log10((upper - cate || se || Math.abs(cate) || 1) * data.factor));
      const decimals = Math.min(Math.max(digits, data.ratio ? 2 : 0), 12);
      const text = (x) => (data.ratio ? Math.exp(x) : x * data.factor).toFixed(decimals);
      const limits = Number.isFinite(lower)
        ? `95% ${setting.interval} ${text(lower)} to ${text(upper)}`
        : Number.isNaN(se) ? "This estimator has no valid interval."
        : "The trials are too few for an interval.";
      output.querySelector("strong").textContent = problem ? "–" : text(cate);
      output.querySelector(".limits").textContent = problem ?? limits;
      output.querySelector(".verdict").textContent = verdict(lower, upper, arms);
      output.querySelector(".risks").textContent = given.problem ?? risks(control, treated, arms, data.ratio ? 1 : decimals);
      if (assumed) {
        output.querySelector(".risks").append(` This assumes the average risk with ${arms[1]}, whatever the patient. Type their own if you know it.`);
      }
      output.querySelector(".caution").textContent = all([...readings, { caution: setting.note }], "caution");
    }

    form.addEventListener("input", show);
    // A browser that refills the fields, as after Back, sends no input event.
    addEventListener("pageshow", show);
    form.hidden = false;
    show();
  }
}
