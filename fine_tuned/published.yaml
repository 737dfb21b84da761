# The results of Papoudakis et al. 2021, "Benchmarking Multi-Agent Deep Reinforcement Learning
# Algorithms in Cooperative Tasks", with parameter sharing. `benchmarl report --reference` shows them.
#
# A figure is [mean over the seeds, half the width of its 95% interval]. "maximum" is from Table 3,
# and "average" from Table 6. The MPE rows are left out: they come from a fork of the original MPE,
# whose rewards differ from those of PettingZoo's and VMAS's versions.
source: Papoudakis et al. 2021, arXiv:2006.07869v4, Tables 3 and 6
metric: summed_return
seeds: 5
evaluations: 41
tasks:
  lbf/foraging_8x8_2p_2f_coop:
    iql: {frames: 2_000_000, maximum: [1.00, 0.00], average: [0.75, 0.04]}
    ia2c: {frames: 20_000_000, maximum: [1.00, 0.00], average: [0.97, 0.00]}
    ippo: {frames: 20_000_000, maximum: [1.00, 0.00], average: [0.94, 0.02]}
    maddpg: {frames: 2_000_000, maximum: [0.46, 0.02], average: [0.32, 0.02]}
    coma: {frames: 20_000_000, maximum: [0.61, 0.30], average: [0.32, 0.12]}
    maa2c: {frames: 20_000_000, maximum: [1.00, 0.00], average: [0.97, 0.00]}
    mappo: {frames: 20_000_000, maximum: [1.00, 0.00], average: [0.95, 0.01]}
    vdn: {frames: 2_000_000, maximum: [1.00, 0.00], average: [0.64, 0.09]}
    qmix: {frames: 2_000_000, maximum: [0.96, 0.07], average: [0.39, 0.10]}
  lbf/foraging_8x8_2p_2f_coop_2s:
    iql: {frames: 2_000_000, maximum: [1.00, 0.00], average: [0.86, 0.01]}
    ia2c: {frames: 20_000_000, maximum: [1.00, 0.00], average: [0.97, 0.00]}
    ippo: {frames: 20_000_000, maximum: [0.78, 0.05], average: [0.50, 0.01]}
    maddpg: {frames: 2_000_000, maximum: [0.70, 0.04], average: [0.54, 0.05]}
    coma: {frames: 20_000_000, maximum: [0.45, 0.15], average: [0.24, 0.08]}
    maa2c: {frames: 20_000_000, maximum: [1.00, 0.00], average: [0.97, 0.00]}
    mappo: {frames: 20_000_000, maximum: [0.85, 0.06], average: [0.77, 0.02]}
    vdn: {frames: 2_000_000, maximum: [1.00, 0.00], average: [0.83, 0.01]}
    qmix: {frames: 2_000_000, maximum: [1.00, 0.00], average: [0.77, 0.03]}
  lbf/foraging_10x10_3p_3f:
    iql: {frames: 2_000_000, maximum: [0.93, 0.02], average: [0.54, 0.02]}
    ia2c: {frames: 20_000_000, maximum: [1.00, 0.00], average: [0.95, 0.01]}
    ippo: {frames: 20_000_000, maximum: [0.98, 0.01], average: [0.90, 0.02]}
    maddpg: {frames: 2_000_000, maximum: [0.24, 0.04], average: [0.20, 0.06]}
    coma: {frames: 20_000_000, maximum: [0.19, 0.06], average: [0.15, 0.05]}
    maa2c: {frames: 20_000_000, maximum: [1.00, 0.00], average: [0.95, 0.01]}
    mappo: {frames: 20_000_000, maximum: [0.99, 0.01], average: [0.91, 0.01]}
    vdn: {frames: 2_000_000, maximum: [0.84, 0.08], average: [0.40, 0.05]}
    qmix: {frames: 2_000_000, maximum: [0.84, 0.08], average: [0.32, 0.07]}
  lbf/foraging_10x10_3p_3f_2s:
    iql: {frames: 2_000_000, maximum: [0.86, 0.01], average: [0.69, 0.02]}
    ia2c: {frames: 20_000_000, maximum: [0.94, 0.03], average: [0.84, 0.01]}
    ippo: {frames: 20_000_000, maximum: [0.70, 0.03], average: [0.62, 0.01]}
    maddpg: {frames: 2_000_000, maximum: [0.41, 0.03], average: [0.27, 0.02]}
    coma: {frames: 20_000_000, maximum: [0.29, 0.12], average: [0.23, 0.06]}
    maa2c: {frames: 20_000_000, maximum: [0.96, 0.02], average: [0.85, 0.02]}
    mappo: {frames: 20_000_000, maximum: [0.72, 0.03], average: [0.66, 0.01]}
    vdn: {frames: 2_000_000, maximum: [0.90, 0.03], average: [0.64, 0.02]}
    qmix: {frames: 2_000_000, maximum: [0.90, 0.01], average: [0.67, 0.01]}
  lbf/foraging_15x15_3p_5f:
    iql: {frames: 2_000_000, maximum: [0.17, 0.08], average: [0.09, 0.02]}
    ia2c: {frames: 20_000_000, maximum: [0.89, 0.04], average: [0.61, 0.06]}
    ippo: {frames: 20_000_000, maximum: [0.77, 0.08], average: [0.41, 0.09]}
    maddpg: {frames: 2_000_000, maximum: [0.10, 0.02], average: [0.08, 0.00]}
    coma: {frames: 20_000_000, maximum: [0.08, 0.04], average: [0.06, 0.03]}
    maa2c: {frames: 20_000_000, maximum: [0.87, 0.06], average: [0.59, 0.09]}
    mappo: {frames: 20_000_000, maximum: [0.77, 0.02], average: [0.43, 0.09]}
    vdn: {frames: 2_000_000, maximum: [0.15, 0.02], average: [0.08, 0.01]}
    qmix: {frames: 2_000_000, maximum: [0.09, 0.04], average: [0.04, 0.01]}
  lbf/foraging_15x15_4p_3f:
    iql: {frames: 2_000_000, maximum: [0.54, 0.18], average: [0.24, 0.05]}
    ia2c: {frames: 20_000_000, maximum: [0.99, 0.01], average: [0.89, 0.03]}
    ippo: {frames: 20_000_000, maximum: [0.98, 0.01], average: [0.82, 0.06]}
    maddpg: {frames: 2_000_000, maximum: [0.17, 0.03], average: [0.13, 0.01]}
    coma: {frames: 20_000_000, maximum: [0.17, 0.04], average: [0.12, 0.03]}
    maa2c: {frames: 20_000_000, maximum: [1.00, 0.00], average: [0.92, 0.01]}
    mappo: {frames: 20_000_000, maximum: [0.96, 0.02], average: [0.79, 0.03]}
    vdn: {frames: 2_000_000, maximum: [0.38, 0.13], average: [0.16, 0.03]}
    qmix: {frames: 2_000_000, maximum: [0.15, 0.06], average: [0.08, 0.01]}
  lbf/foraging_15x15_4p_5f:
    iql: {frames: 2_000_000, maximum: [0.22, 0.04], average: [0.15, 0.03]}
    ia2c: {frames: 20_000_000, maximum: [0.93, 0.03], average: [0.59, 0.06]}
    ippo: {frames: 20_000_000, maximum: [0.67, 0.22], average: [0.40, 0.13]}
    maddpg: {frames: 2_000_000, maximum: [0.12, 0.06], average: [0.13, 0.01]}
    coma: {frames: 20_000_000, maximum: [0.12, 0.06], average: [0.07, 0.02]}
    maa2c: {frames: 20_000_000, maximum: [0.95, 0.01], average: [0.73, 0.02]}
    mappo: {frames: 20_000_000, maximum: [0.70, 0.25], average: [0.39, 0.14]}
    vdn: {frames: 2_000_000, maximum: [0.30, 0.04], average: [0.15, 0.02]}
    qmix: {frames: 2_000_000, maximum: [0.25, 0.09], average: [0.09, 0.02]}
  rware/tiny_2ag:
    iql: {frames: 4_000_000, maximum: [0.28, 0.38], average: [0.04, 0.03]}
    ia2c: {frames: 40_000_000, maximum: [8.18, 1.25], average: [2.91, 0.45]}
    ippo: {frames: 40_000_000, maximum: [20.22, 1.76], average: [12.63, 1.38]}
    maddpg: {frames: 4_000_000, maximum: [0.44, 0.34], average: [0.11, 0.07]}
    coma: {frames: 40_000_000, maximum: [0.48, 0.34], average: [0.13, 0.05]}
    maa2c: {frames: 40_000_000, maximum: [8.38, 2.59], average: [3.20, 0.41]}
    mappo: {frames: 40_000_000, maximum: [21.16, 1.50], average: [15.42, 1.20]}
    vdn: {frames: 4_000_000, maximum: [0.12, 0.07], average: [0.03, 0.01]}
    qmix: {frames: 4_000_000, maximum: [0.14, 0.19], average: [0.03, 0.03]}
  rware/tiny_4ag:
    iql: {frames: 4_000_000, maximum: [0.72, 0.37], average: [0.33, 0.13]}
    ia2c: {frames: 40_000_000, maximum: [26.34, 4.60], average: [10.30, 0.93]}
    ippo: {frames: 40_000_000, maximum: [31.82, 10.71], average: [22.68, 7.40]}
    maddpg: {frames: 4_000_000, maximum: [0.54, 0.10], average: [0.28, 0.03]}
    coma: {frames: 40_000_000, maximum: [1.16, 0.15], average: [0.39, 0.06]}
    maa2c: {frames: 40_000_000, maximum: [32.50, 9.79], average: [14.39, 4.01]}
    mappo: {frames: 40_000_000, maximum: [49.42, 1.22], average: [40.17, 1.42]}
    vdn: {frames: 4_000_000, maximum: [0.80, 0.28], average: [0.29, 0.13]}
    qmix: {frames: 4_000_000, maximum: [0.30, 0.19], average: [0.10, 0.09]}
  rware/small_4ag:
    iql: {frames: 4_000_000, maximum: [0.14, 0.28], average: [0.03, 0.04]}
    ia2c: {frames: 40_000_000, maximum: [6.54, 1.15], average: [2.45, 0.18]}
    ippo: {frames: 40_000_000, maximum: [19.78, 3.12], average: [9.19, 2.36]}
    maddpg: {frames: 4_000_000, maximum: [0.18, 0.12], average: [0.06, 0.02]}
    coma: {frames: 40_000_000, maximum: [0.16, 0.16], average: [0.08, 0.01]}
    maa2c: {frames: 40_000_000, maximum: [10.30, 1.48], average: [3.48, 0.42]}
    mappo: {frames: 40_000_000, maximum: [27.00, 1.80], average: [18.12, 1.11]}
    vdn: {frames: 4_000_000, maximum: [0.18, 0.27], average: [0.02, 0.03]}
    qmix: {frames: 4_000_000, maximum: [0.06, 0.08], average: [0.01, 0.01]}
