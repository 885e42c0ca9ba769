import { h, number } from "./ui.js";

const sum = (values) => values.reduce((total, value) => total + value, 0);

/** How many of `buckets` are one of `kinds`. */
export const total = (buckets, kinds) =>
  sum(buckets.filter((bucket) => kinds.includes(bucket.what)).map((bucket) => bucket.count));

/** Stacked bars over the status's time. Each layer is a label, a tone, and the kinds that it adds up. */
export function chart(status, buckets, layers) {
  const step = status.step_seconds * 1000;
  const first = Math.floor(Date.parse(status.since) / step) * step;
  const columns = Array.from({ length: Math.floor((Date.now() - first) / step) + 1 }, (_, index) => {
    const own = buckets.filter((bucket) => Date.parse(bucket.at) === first + index * step);
    return { time: new Date(first + index * step), counts: layers.map(([, , kinds]) => total(own, kinds)) };
  });

  // A round top that halves to a whole number.
  const highest = Math.max(2, ...columns.map(({ counts }) => sum(counts)));
  const unit = 10 ** Math.floor(Math.log10(highest));
  const top = [2, 4, 6, 8, 10].find((factor) => factor * unit >= highest) * unit;
  const format = step > 3600_000 ? { month: "short", day: "numeric" } : { hour: "2-digit", minute: "2-digit" };
  const label = (column) => column.time.toLocaleString(undefined, format);

  const bar = (column) => {
    const pieces = column.counts.map((count, index) => {
      const piece = count > 0 && h(`.fill.${layers[index][1]}`);
      if (piece) piece.style.height = `${(100 * count) / top}%`;
      return piece;
    });
    const detail = layers.map(([name], index) => `${name}: ${number(column.counts[index])}`);
    return h(".bar", { title: [column.time.toLocaleString(), ...detail].join("\n") }, pieces);
  };
  const key = ([name, tone, kinds]) =>
    h("li", {}, h(`i.fill.${tone}`), name, h("b", {}, number(total(buckets, kinds))));
  const times = [columns[0], columns[columns.length >> 1], columns.at(-1)].map((column) =>
    h("span", {}, label(column)),
  );
  const scale = [top, top / 2, 0].map((value) =>
    h("span", {}, value.toLocaleString(undefined, { notation: "compact" })),
  );
  const plot = h(
    ".chart",
    { ariaHidden: true },
    h(".scale", {}, scale),
    h(".bars", {}, columns.map(bar)),
    h(".times", {}, times),
  );
  return [h("ul.legend", {}, layers.map(key)), plot];
}
