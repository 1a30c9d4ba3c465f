// The delta rule token by token, in float32: decodes, drafts, and whatever the chunked form has left. It is a
// call's last kernel, so it also reports bad slots, zeroes rows without a result, and updates both rings.
//
// CTA:   one head of one sequence, whose state it holds in registers, up to 128 columns at a time.
// Warp:  32 columns of all rows, so no sum leaves a warp. A lane has 4 columns of a quarter of the rows.
// Sync:  a sequence's CTAs all read its journal's lengths, and those of a key head its convolution's state.
//        Each counts itself in DeltaArgs::arrivals once it has, and the last one writes them.
// No bit depends on where a block or a call begins: a replay is a token's own update.
#pragma once

#include "cuda/delta/schedule.cuh"

namespace fda::delta {

// On an H200, a decode whose warps read half lines of the state took 15% longer. Keys of 256 leave no choice.
constexpr int kWarpColumns = kKeyDim > 128 ? 16 : 32, kRowLanes = kWarpColumns / 4,
              kWarpRows = 128 / kRowLanes;
constexpr int kStripColumns = kValueDim < 128 ? kValueDim : 128, kStripWarps = kStripColumns / kWarpColumns;
constexpr int kStripThreads = 32 * kStripWarps, kStripChannels = 2 * kKeyDim + kStripColumns;
constexpr int kResidentCtas = 256 / kStripThreads;  // on an SM, as a thread has 128 of a state's values
constexpr int kBlockTokens = 8, kWarpTokens = kBlockTokens / kStripWarps;
constexpr int kPaddingTokens = 64;  // that a CTA behind the heads' looks at

// A CTA's. It lies in shared memory, since the state leaves few registers.
struct Task : DeltaSequence {
  int seq, head, key_head;
  int begin;  // the tokens in its state, after any chunks
};

struct alignas(16) RecurrentShared {
  struct Token {
    float k[kKeyDim], decay[kKeyDim], value[kStripColumns];  // as in a journal's entry, once v has become u
    float q[kKeyDim], out[kStripColumns];
  } tokens[kBlockTokens];
  float betas[kBlockTokens];
  Task task;
  Fault fault;
  alignas(16) Element inputs[kMaxConvTaps - 1 + kBlockTokens][kStripChannels];  // q, k and v
  Element z[kBlockTokens][kValueDim];
  float conv_weight[kMaxConvTaps][kStripChannels], norm[kValueDim];
};
static_assert(sizeof(RecurrentShared) <= kSm86SharedBytes);

// A warp copies `count` values.
template <class T>
FDA_DEVICE void copy_row(T* to, const T* from, int count, bool live = true) {
  constexpr int kEach = 16 / sizeof(T);
#pragma unroll
  for (int i = 0; i < count; i += 32 * kEach) {
    const int own = i + lane_id() * kEach;
    if (own < count) copy_async(shared_address(to + own), from + own, live);
  }
}

class StateStrip {
 public:
  FDA_DEVICE void load(const SlotMatrices& states, int slot, int head, int column) {
    each_row(states, slot, head, column, [](Quad& own, float4* stored) {
      const float4 x = __ldcg(stored);
      own = {x.x, x.y, x.z, x.w};
    });
  }
  FDA_DEVICE void store(const SlotMatrices& states, int slot, int head, int column) {
    each_row(states, slot, head, column,
             [](Quad& own, float4* stored) { __stcg(stored, {own.at[0], own.at[1], own.at[2], own.at[3]}); });
  }
  FDA_DEVICE void clear() {
    each([](float& s, int, int) { s = 0; });
  }

  FDA_DEVICE void replay(const RecurrentShared::Token& token) {
    const Column k = rows_of(token.k), decay = rows_of(token.decay);
    const Quad u = widen<4>(token.value + first_column());
    each([&](float& s, int row, int c) { s = fmaf(k[row], u.at[c], __fmul_rn(s, decay[row])); });
  }

  FDA_DEVICE void advance(RecurrentShared::Token& token, float beta) {
    const Column k = rows_of(token.k), decay = rows_of(token.decay);
    Quad u = widen<4>(token.value + first_column()), predicted = {}, out = {};
    each([&](float& s, int row, int c) {
      s = __fmul_rn(s, decay[row]), predicted.at[c] = fmaf(k[row], s, predicted.at[c]);
    });
#pragma unroll
    for (int c = 0; c < 4; ++c) u.at[c] = (u.at[c] - sum_of_lanes<kRowLanes>(predicted.at[c])) * beta;
    const Column q = rows_of(token.q);
    each([&](float& s, int row, int c) {
      s = fmaf(k[row], u.at[c], s), out.at[c] = fmaf(q[row], s, out.at[c]);
    });
#pragma unroll
    for (int c = 0; c < 4; ++c) out.at[c] = sum_of_lanes<kRowLanes>(out.at[c]);
    __syncwarp();
    if (first_row() == 0) narrow(u, token.value + first_column()), narrow(out, token.out + first_column());
  }

 private:
  using Quad = Run<float, 4>;
  static constexpr int kRows = 4 * kKeyDim / kWarpRows;

  struct Column {
    Quad quads[kRows / 4];

    FDA_DEVICE float operator[](int row) const { return quads[row / 4].at[row % 4]; }
  };

  // A lane has four adjacent rows of every kWarpRows.
  FDA_DEVICE static int first_row() { return lane_id() / kRowLanes * 4; }
  FDA_DEVICE static int first_column() {
    return thread_id() / 32 * kWarpColumns + thread_id() % kRowLanes * 4;
  }

  FDA_DEVICE static Column rows_of(const float* all) {
    Column own;
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) own.quads[i] = widen<4>(all + kWarpRows * i + first_row());
    return own;
  }

  template <class F>
  FDA_DEVICE void each(F f) {
#pragma unroll
    for (int i = 0; i < 4 * kRows; ++i) f(rows_[i / 4].at[i % 4], i / 4, i % 4);
  }

  template <class F>
  FDA_DEVICE void each_row(const SlotMatrices& states, int slot, int head, int column, F f) {
    float* row = states.row(slot, head, first_row()) + column + first_column();
    asm volatile(""
                 : "+l"(row));  // hoisted out of the tokens' loop, every row's address would take registers
#pragma unroll
    for (int i = 0; i < kRows; row += (++i % 4 ? 1 : kWarpRows - 3) * states.row_stride)
      f(rows_[i], reinterpret_cast<float4*>(row));
  }

  Quad rows_[kRows];
};

// Brings a block of one strip's tokens into shared memory, and takes its results away.
struct TokenBlock {
  const Params& p;
  RecurrentShared& shared;
  const Task& s;
  int column;
  Range positions;

  FDA_DEVICE int first_new() const { return most(positions.begin, s.cached); }
  FDA_DEVICE static int warp() { return uniform(thread_id() / 32); }

  // Of a warp's tokens, as they are stored.
  struct Gates {
    static constexpr int kEach = kByChannel ? kKeyDim / 32 : 1;
    uint32_t g[kWarpTokens][kEach], beta[kWarpTokens];
    float bias[kEach], rate;
  };

  // Its few bytes go ahead of the state's, and are prepared while those arrive.
  FDA_DEVICE Gates request(bool is_first) const {
    copy_inputs(is_first);
    Gates gates = {};
    const int first = first_new() + warp();
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      if (first + i * kStripWarps >= positions.end) break;
      const int token = s.token_at(first + i * kStripWarps);
      gates.beta[i] = load_gate(p.beta, token, s.head);
#pragma unroll
      for (int c = 0; c < Gates::kEach; ++c)
        gates.g[i][c] = load_gate(p.g, token, s.head, kByChannel * (lane_id() + 32 * c));
    }
    if (p.layer) {
      gates.rate = p.layer.rates[s.head];
#pragma unroll
      for (int c = 0; c < Gates::kEach; ++c) gates.bias[c] = dt_bias(p, s.head, lane_id() + 32 * c);
    }
    return gates;
  }

  template <class F>
  FDA_DEVICE void prepare(const Gates& gates, F then) const {
    activate(gates);
    wait_for_copies<0>();
    __syncthreads();
#pragma unroll 1
    for (int task = warp(); task < 3 * (positions.end - first_new()); task += kStripWarps) {
      const int row = task / 3, part = task % 3;
      RecurrentShared::Token& token = shared.tokens[first_new() + row - positions.begin];
      if (part == 2)
        narrow(activated<kStripColumns>(row, 2 * kKeyDim), token.value + lane_id() * (kStripColumns / 32));
      else
        normalize(activated<kKeyDim>(row, part * kKeyDim), part ? 1 : p.scale, part ? token.k : token.q);
    }
    __syncthreads();
    then();
  }

  // The strips share an entry's key and decays, so only the last may replace them.
  FDA_DEVICE void write() const {
    const bool is_last = column + kStripColumns == kValueDim;
    constexpr int kOwn = kStripColumns / 32, kOwnKeys = kKeyDim / 32;
#pragma unroll 1
    for (int position = first_new() + warp(); position < positions.end; position += kStripWarps) {
      const int t = position - positions.begin;
      const RecurrentShared::Token& token = shared.tokens[t];
      Element* out = p.out.at<Element>(s.token_at(position), s.head);
      if (p.layer && p.layer.norm && is_last)
        write_normed(t, out);
      else
        narrow(widen<kOwn>(token.out + lane_id() * kOwn), out + column + lane_id() * kOwn);
      if (position < s.checkpoint) continue;
      float* entry = p.journal.entry(s.slot, s.head, position);
      narrow(widen<kOwn>(token.value + lane_id() * kOwn), entry + 2 * kKeyDim + column + lane_id() * kOwn);
      if (!is_last) continue;
      narrow(widen<kOwnKeys>(token.k + lane_id() * kOwnKeys), entry + lane_id() * kOwnKeys);
      narrow(widen<kOwnKeys>(token.decay + lane_id() * kOwnKeys), entry + kKeyDim + lane_id() * kOwnKeys);
    }
  }

 private:
  // From a row with all the convolution's channels.
  template <class T>
  FDA_DEVICE void copy_channels(T* to, const T* all, bool live = true) const {
    const int keys = p.shape.kv_heads * kKeyDim;
    copy_row(to, all + s.key_head * kKeyDim, kKeyDim, live);
    copy_row(to + kKeyDim, all + keys + s.key_head * kKeyDim, kKeyDim, live);
    copy_row(to + 2 * kKeyDim, all + 2 * keys + s.head * kValueDim + column, kStripColumns, live);
  }

  FDA_DEVICE void gather_channels(Element* to, int row) const {
    const int keys = p.shape.kv_heads * kKeyDim;
#pragma unroll
    for (int i = 0; i < kStripChannels; i += 32) {
      const int first = i < 2 * kKeyDim ? i / kKeyDim * keys + s.key_head * kKeyDim + i % kKeyDim
                                        : 2 * keys + s.head * kValueDim + column + i - 2 * kKeyDim;
      to[i + lane_id()] = p.layer.conv.history<Element>(s.slot, first + lane_id())[row];
    }
  }

  FDA_DEVICE void copy_inputs(bool is_first) const {
    const Convolution& conv = p.layer.conv;
#pragma unroll 1
    for (int position = positions.begin + warp(); position < positions.end; position += kStripWarps) {
      const int t = position - positions.begin, token = s.token_at(position);
      if (position < s.cached) {
        const float* entry = p.journal.entry(s.slot, s.head, position);
        copy_row(shared.tokens[t].k, entry, kKeyDim),
            copy_row(shared.tokens[t].decay, entry + kKeyDim, kKeyDim);
        copy_row(shared.tokens[t].value, entry + 2 * kKeyDim + column, kStripColumns);
      } else if (p.layer) {
        if (p.layer.norm) copy_row(shared.z[t], p.layer.z.at<Element>(token, s.head), kValueDim);
      } else {
        Element* to = shared.inputs[position - first_new()];
        copy_row(to, p.q.at<Element>(token, s.key_head), kKeyDim);
        copy_row(to + kKeyDim, p.k.at<Element>(token, s.key_head), kKeyDim);
        copy_row(to + 2 * kKeyDim, p.v.at<Element>(token, s.head) + column, kStripColumns);
      }
    }
    if (p.layer) {
      const int oldest = first_new() - (conv.taps - 1);
#pragma unroll 1
      for (int position = oldest + warp(); position < positions.end; position += kStripWarps) {
        Element* to = shared.inputs[position - oldest];
        if (conv.in_order && 0 <= position && position < s.cached)
          gather_channels(to, conv.rows - (s.cached - position));
        else
          copy_channels(to, conv_input(p, s, position < 0 ? s.cached : position), position >= 0);
      }
#pragma unroll 1
      for (int tap = kStripWarps - 1 - warp(); is_first && tap < conv.taps; tap += kStripWarps)
        copy_channels(shared.conv_weight[tap], conv.weight + tap * conv.channels);
      if (is_first && p.layer.norm && warp() == kStripWarps - 1)
        copy_row(shared.norm, p.layer.norm, kValueDim);
    }
    commit_copies();
  }

  FDA_DEVICE void activate(const Gates& gates) const {
#pragma unroll
    for (int i = 0, t = first_new() + warp() - positions.begin; i < kWarpTokens; ++i, t += kStripWarps) {
      if (t >= positions.size()) break;
      float decay;
#pragma unroll
      for (int c = 0; c < kKeyDim / 32; ++c) {
        if (c < Gates::kEach) {
          const float given = widen_gate(p.g, gates.g[i][c % Gates::kEach]);
          const float g = p.layer ? -gates.rate * softplus(given + gates.bias[c % Gates::kEach]) : given;
          decay = g > -0.125f ? 1 + expm1f(g) : expf(g);  // a bias near 1 would add up over many tokens
        }
        shared.tokens[t].decay[lane_id() + 32 * c] = decay;
      }
      if (lane_id() == 0) shared.betas[t] = beta_of(p, gates.beta[i]);
    }
  }

  template <int kWidth>
  FDA_DEVICE Run<float, kWidth / 32> activated(int row, int first_channel) const {
    constexpr int kOwn = kWidth / 32;
    const int channel = first_channel + lane_id() * kOwn;
    if (!p.layer) return widen<kOwn>(shared.inputs[row] + channel);
    Run<float, kOwn> sum = {};
#pragma unroll 2
    for (int tap = 0; tap < p.layer.conv.taps; ++tap) {
      const auto x = widen<kOwn>(shared.inputs[row + tap] + channel);
      const auto weight = widen<kOwn>(shared.conv_weight[tap] + channel);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) sum.at[i] = fmaf(x.at[i], weight.at[i], sum.at[i]);
    }
#pragma unroll
    for (int i = 0; i < kOwn; ++i) sum.at[i] = silu(sum.at[i]);
    return sum;
  }

  FDA_DEVICE static void normalize(Run<float, kKeyDim / 32> x, float length, float* to) {
    const float factor = length * rsqrtf(sum_of_squares(x) + kDeltaNormEps);
#pragma unroll
    for (float& value : x.at) value *= factor;
    narrow(x, to + lane_id() * (kKeyDim / 32));
  }

  // An earlier strip's columns come back from `out`. This one's are rounded as those were.
  FDA_DEVICE void write_normed(int t, Element* out) const {
    constexpr int kOwn = kValueDim / 32;
    const int own = lane_id() * kOwn;
    auto x = own < column ? widen<kOwn>(out + own) : widen<kOwn>(shared.tokens[t].out + own - column);
#pragma unroll
    for (float& value : x.at) value = float(Element(value));
    apply_gated_norm(p.layer, x, widen<kOwn>(shared.z[t] + own), widen<kOwn>(shared.norm + own));
    narrow(x, out + own);
  }
};

// The channels of a key head and of its value heads.
FDA_DEVICE void remember_inputs(const Params& p, const DeltaSequence& s, int key_head) {
  const Convolution& conv = p.layer.conv;
  const int keys = p.shape.kv_heads * kKeyDim, values = p.group.value * kValueDim;
  const auto channel = [&](int i) {
    return i < 2 * kKeyDim ? i / kKeyDim * keys + key_head * kKeyDim + i % kKeyDim
                           : 2 * keys + key_head * values + i - 2 * kKeyDim;
  };
  if (conv.in_order) {
#pragma unroll 1
    for (int i = threadIdx.x; i < 2 * kKeyDim + values; i += kStripThreads)
      shift_history<Element>(p, s, channel(i));
    return;
  }
#pragma unroll 1
  for (int position = most(s.cached, s.length - conv.rows) + threadIdx.x / 64; position < s.length;
       position += kStripThreads / 64) {
    const Element* from = p.q.at<Element>(s.token_at(position), 0);
    Element* to = conv.input<Element>(s.slot, position);
#pragma unroll 1
    for (int i = threadIdx.x % 64 * kPerVector; i < 2 * kKeyDim + values; i += 64 * kPerVector)
      *reinterpret_cast<uint4*>(to + channel(i)) = *reinterpret_cast<const uint4*>(from + channel(i));
  }
}

// By a warp.
FDA_DEVICE void zero_row(Element* row, int count) {
#pragma unroll 1
  for (int i = lane_id() * kPerVector; i < count; i += 32 * kPerVector)
    *reinterpret_cast<uint4*>(row + i) = {};
}

FDA_DEVICE void zero_padding(const Params& p, int first_token) {
  constexpr int kOwn = kPaddingTokens / kStripWarps;
  const int first = first_token + threadIdx.x / 32 * kOwn, token = first + lane_id();
  const bool is_own = token < least(first + kOwn, p.shape.tokens);
  for (unsigned rows = __ballot_sync(~0u, is_own && plan_slots(p.plan, p.shape)[token].seq < 0); rows;
       rows &= rows - 1)
    zero_row(p.out.at<Element>(first + __ffs(rows) - 1, 0), p.shape.q_heads * kValueDim);
}

// Thread 0 arrives for the convolution's state, and thread 32 for the journal's lengths.
FDA_DEVICE unsigned others_to_arrive(const Params& p) { return (thread_id() ? p.heads : p.group).value - 1; }

// Returns how many came earlier, or ~0u in the other threads.
FDA_DEVICE unsigned arrive(const Params& p, const Task& task) {
  const unsigned thread = thread_id();
  if (!(thread == 0 && p.layer) && !(thread == 32 && p.journal.depth)) return ~0u;
  unsigned* own = p.arrivals + int64_t(task.seq) * (p.shape.kv_heads + 1);
  return atomicInc(own + (thread ? 0 : task.key_head + 1), others_to_arrive(p));
}

// Brings what a CTA will read of its slot into L2, if that has no gaps: `rows` of its state, and its rings.
// The earlier kernel may still be writing the slots and the plan, so those must not stay in L1.
FDA_DEVICE void prefetch_state(const Params& p, int cta, int rows) {
  const int seq = p.heads.quotient(cta);
  if (seq >= p.shape.num_seqs || p.states.row_stride != kValueDim) return;
  const Sequence& planned = plan_sequences(p.plan)[seq];
  const int slot = __ldcg(p.slots + seq), q_len = __ldcg(&planned.q_len), kv_len = __ldcg(&planned.kv_len);
  if (q_len && q_len < kv_len && !p.chunked_tokens(q_len) && unsigned(slot) < unsigned(p.num_slots)) {
    if (rows)
      prefetch_bytes(p.states.row(slot, cta - seq * p.heads.value, 0), rows * kValueDim * sizeof(float));
    if (p.journal.depth) {
      prefetch_l2(p.journal.lengths + slot);
      if (p.journal.entries.row_stride == 2 * kKeyDim + kValueDim)
        prefetch_bytes(p.journal.entries.row(slot, cta - seq * p.heads.value, 0),
                       p.journal.depth * p.journal.entries.row_stride * sizeof(float));
    }
    const Convolution& conv = p.layer.conv;
    if (const int head = cta - seq * p.heads.value; p.layer && !conv.in_order && head < conv.rows)
      prefetch_bytes(conv.input<Element>(slot, head), conv.channels * sizeof(Element));
  }
}

// The same for a warp's columns of its first `rows`.
FDA_DEVICE void prefetch_columns(const Params& p, int slot, int head, int rows) {
  if (unsigned(slot) >= unsigned(p.num_slots)) return;
#pragma unroll 1
  for (int row = lane_id(); row < rows; row += 32)
    prefetch_l2(p.states.row(slot, head, row) + thread_id() / 32 * kWarpColumns);
}

// When a warp asks for its state.
enum class Order {
  kStateFirst,   // before its CTA has checked the slot
  kInputsFirst,  // with a journal, whose entries would arrive late behind the state
  // With one wave of CTAs all reads would end together, and memory would idle while they compute and write.
  // So half of the warps ask first, and the others once the tokens are prepared.
  kStaggered,
};

// Each of an SM's schedulers gets one warp of either half.
FDA_DEVICE bool is_in_early_half() {
  unsigned place;
  asm volatile("mov.u32 %0, %%warpid;" : "=r"(place));
  return uniform(place / 4 ^ place / 2) % 2 == 0;
}

FDA_DEVICE bool fills_sms(const Params& p) {
  return 4 * p.shape.num_seqs * p.shape.q_heads > 3 * kResidentCtas * p.schedule.sms;
}

// The first wave starts on its states while the earlier kernel ends. One that fills the SMs starts late, and
// whole states would then hold up its tokens.
template <Order kOrder>
FDA_DEVICE void prefetch_first_wave(const Params& p, int seq, int head, bool is_early) {
  if (blockIdx.x >= kResidentCtas * p.schedule.sms || seq >= p.shape.num_seqs || p.schedule.most_chunks)
    return;
  constexpr bool kStaggered = kOrder == Order::kStaggered;
  if (threadIdx.x == 0)
    prefetch_state(p, blockIdx.x, !fills_sms(p) ? kKeyDim : kStaggered ? 0 : kKeyDim * 3 / 8);
  if (kStaggered && is_early && fills_sms(p))
    prefetch_columns(p, __ldcg(p.slots + seq), head, kKeyDim * 3 / 4);
}

template <Order kOrder>
__global__ void __launch_bounds__(kStripThreads, kResidentCtas)
    recurrent_kernel(const __grid_constant__ Params p) {
  extern __shared__ uint4 shared_bytes[];
  auto& shared = *reinterpret_cast<RecurrentShared*>(shared_bytes);
  const int heads = p.shape.q_heads, seq = p.heads.quotient(blockIdx.x), head = blockIdx.x - seq * heads;
  const auto pad = [&] { zero_padding(p, (blockIdx.x - p.shape.num_seqs * heads) * kPaddingTokens); };
  // The schedule was complete before the last kernel started. One CTA waits for that kernel's end.
  if (p.schedule.most_chunks && blockIdx.x + 1 < gridDim.x) {
    if (seq >= p.shape.num_seqs) return pad();
    if (__ldcg(p.schedule.is_finished + seq)) return;
  }
  const bool is_early = kOrder == Order::kStaggered ? is_in_early_half() : kOrder == Order::kStateFirst;
  prefetch_first_wave<kOrder>(p, seq, head, is_early);
  wait_for_earlier();
  allow_later();
  if (seq >= p.shape.num_seqs) return pad();
  const Sequence planned = plan_sequences(p.plan)[seq];
  const bool may_be_taken = slot_is_taken<1>(p, seq, threadIdx.x, kStripThreads);
  StateStrip state;
  if (const int slot = p.slots[seq]; is_early && planned.q_len && unsigned(slot) < unsigned(p.num_slots))
    state.load(p.states, slot, head, 0);
  if (planned.q_len == 0) return;
  const int chunked = p.chunked_tokens(planned.q_len);
  if (threadIdx.x == kStripThreads - 1) {
    const Fault fault = delta_fault(p, seq);
    if (fault == Fault::kNone) {
      const DeltaSequence s = delta_sequence(p, seq);
      shared.task = {s, seq, head, p.group.quotient(head), chunked ? s.cached + chunked : s.start};
    }
    shared.fault = fault;
  }
  const bool is_taken = __syncthreads_or(may_be_taken);
  if (const Fault fault = shared.fault; is_taken || fault != Fault::kNone) {
    if (head == 0 && threadIdx.x == 0)
      report(p.fault, is_taken && fault != Fault::kStateSlot ? Fault::kSharedState : fault, seq);
#pragma unroll 1
    for (int row = threadIdx.x / 32; row < planned.q_len; row += kStripWarps)
      zero_row(p.out.at<Element>(planned.q_start + row, head), kValueDim);
    return;
  }

  const Task& task = shared.task;
  unsigned earlier = task.begin == task.length ? arrive(p, task) : ~0u;
#pragma unroll 1
  for (int column = 0; column < kValueDim; column += kStripColumns) {
#pragma unroll 1
    for (int first = task.begin; first < task.length; first += kBlockTokens) {
      const TokenBlock block = {p, shared, task, column, {first, least(first + kBlockTokens, task.length)}};
      // Side by side, these two would make ptxas copy the state, and spill.
      const auto load = [&] {
        if (first && first == task.begin && (column || !is_early))
          state.load(p.states, task.slot, task.head, column);
      };
      const auto clear = [&] {
        if (first == 0) state.clear();
      };
      if (first > task.begin || column) __syncthreads();
      const auto gates = block.request(first == task.begin);
      if (kOrder == Order::kStaggered && !is_early && first && first == task.begin && column == 0)
        prefetch_columns(p, task.slot, task.head, kKeyDim / 2);
      kOrder == Order::kStaggered ? clear() : load();
      block.prepare(gates, [&] { kOrder == Order::kStaggered ? load() : clear(); });
      // For the next wave, so that memory stays busy while this one computes.
      if (kOrder != Order::kStaggered && threadIdx.x == kStripThreads - 1 && first == task.begin &&
          column == 0)
        prefetch_state(p, blockIdx.x + kResidentCtas * p.schedule.sms, kKeyDim);
      if (block.positions.end == task.length && column + kStripColumns == kValueDim)
        earlier = arrive(p, task);
#pragma unroll 1
      for (int position = first; position < block.positions.end; ++position) {
        if (position < task.cached)
          state.replay(shared.tokens[position - first]);
        else
          state.advance(shared.tokens[position - first], shared.betas[position - first]);
        if (position + 1 == task.checkpoint) state.store(p.states, task.slot, task.head, column);
      }
      __syncthreads();
      block.write();
    }
  }
  const bool is_last = earlier == others_to_arrive(p);
  if (is_last && threadIdx.x) p.journal.lengths[task.slot] = {task.checkpoint, task.length};
  if (p.layer && __syncthreads_or(is_last && !threadIdx.x)) remember_inputs(p, task, task.key_head);
}

inline void launch_recurrent(const Params& p) {
  const int ctas = p.shape.num_seqs * p.shape.q_heads + ceil_div(p.shape.tokens, kPaddingTokens);
  const bool is_one_wave = p.shape.num_seqs * p.shape.q_heads <= kResidentCtas * p.schedule.sms;
  const auto kernel = is_one_wave       ? recurrent_kernel<Order::kStaggered>
                      : p.journal.depth ? recurrent_kernel<Order::kInputsFirst>
                                        : recurrent_kernel<Order::kStateFirst>;
  if (sizeof(RecurrentShared) > kDefaultSharedBytes) allow_shared_bytes(kernel, sizeof(RecurrentShared));
  launch("running the delta rule", kernel, ctas, kStripThreads, sizeof(RecurrentShared), p.launch.stream, p);
}

}  // namespace fda::delta
