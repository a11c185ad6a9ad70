// Writes objects.root, with the layouts that uproot cannot write: root -l -b -q objects.C
// In event i, particle j has the momentum (i + j, 2, 3).
void objects() {
  TFile file("objects.root", "RECREATE");
  TTree tree("events", "");
  struct { float Q2, xB, p[3]; int run; } leaves;
  TLorentzVector vector;
  TVector3 three;
  ROOT::Math::PxPyPzEVector math;
  TClonesArray clones("TLorentzVector"), split_clones("TLorentzVector"), threes("TVector3");
  std::vector<ROOT::Math::PxPyPzEVector> maths;
  std::vector<int> pid = {11, 321};
  std::vector<std::vector<float>> hits = {{1}, {2, 3}};
  std::string text = "text";
  tree.Branch("kin", &leaves, "Q2/F:xB/F:p[3]/F:run/I");
  tree.Branch("whole", &vector, 32000, 0);
  tree.Branch("split", &vector, 32000, 99);
  tree.Branch("dotted.", &vector, 32000, 99);
  tree.Branch("three", &three);
  tree.Branch("math", &math);
  tree.Branch("dotted_math.", &math);
  tree.Branch("clones", &clones, 32000, 0);
  tree.Branch("split_clones", &split_clones);
  tree.Branch("threes", &threes, 32000, 0);
  tree.Branch("maths", &maths);
  tree.Branch("pid", &pid);
  tree.Branch("hits", &hits);
  tree.Branch("text", &text);
  for (int i = 0; i < 20; i++) {
    leaves = {1.f + i, 0.25f, {1.f * i, 2, 3}, 7};
    vector.SetXYZT(i, 2, 3, 50);
    three = vector.Vect();
    math.SetPxPyPzE(i, 2, 3, 50);
    maths.clear();
    for (int j = 0; j < 2; j++) {
      new (clones[j]) TLorentzVector(i + j, 2, 3, 50);
      new (split_clones[j]) TLorentzVector(i + j, 2, 3, 50);
      new (threes[j]) TVector3(i + j, 2, 3);
      maths.emplace_back(i + j, 2, 3, 50);
    }
    tree.Fill();
  }
  tree.Write();
}
